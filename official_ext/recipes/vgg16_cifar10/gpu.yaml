# For the whole data set on one or more GPUs. It has not been run.
recipe: vgg16_custom/gpu
task:
  model: {input_size: [32, 32]}
  train_data: {global_batch_size: 128}
trainer: {epochs: 200}
