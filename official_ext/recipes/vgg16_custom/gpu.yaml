# For the whole data set on one or more GPUs. It has not been run.
task:
  model: {input_size: [224, 224], width: 1.0, dropout: 0.2}
  augmentation: {mixup_alpha: 0.2}
  weight_decay: 5.0e-4
  train_data: {global_batch_size: 64}
trainer:
  epochs: 100
  warmup_fraction: 0.03
  steps_per_loop: 100
  optimizer_config:
    optimizer:
      type: sgd
      sgd: {momentum: 0.9, nesterov: true}
    learning_rate:
      cosine: {initial_learning_rate: 0.05}
runtime:
  mixed_precision_dtype: float16
  enable_xla: true
