# For the whole data set on one or more GPUs. It has not been run.
recipe: vgg16_custom/gpu
trainer: {epochs: 400}
