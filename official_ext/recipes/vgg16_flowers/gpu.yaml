# For the whole data set on one GPU. It has not been run.
recipe: vgg16_custom/gpu
trainer: {epochs: 400}
