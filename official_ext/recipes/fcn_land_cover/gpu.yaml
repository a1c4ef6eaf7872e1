# For the whole data set on one or more GPUs. It has not been run.
task:
  model: {kernel_size: 3, filters: 96, decoder_filters: 96, residual_blocks: 6}
  patch_size: 128
  train_data: {global_batch_size: 64}
trainer:
  epochs: 100
  steps_per_loop: 100
  optimizer_config:
    optimizer:
      type: adamw
    learning_rate:
      cosine: {initial_learning_rate: 2.0e-3}
runtime:
  mixed_precision_dtype: float16
  enable_xla: true
