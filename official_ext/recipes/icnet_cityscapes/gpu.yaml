# For the whole data set on one GPU. It has not been run.
task:
  model:
    input_size: [512, 1024]
    backbone: {type: resnet, model_id: 50}
    dilated: true
    last_level: 5
    pyramid_filters: 128
    fusion_filters: 128
    detail_filters: [32, 64, 96]
    dropout: 0.1
  augmentation: {scale: [0.5, 2.0]}
  backbone_learning_rate_scale: 0.3
  train_data: {global_batch_size: 16}
trainer:
  train_steps: 30000
  steps_per_loop: 50
  optimizer_config:
    optimizer:
      type: adamw
      adamw: {weight_decay_rate: 0.05}
    learning_rate:
      cosine: {initial_learning_rate: 1.0e-3}
runtime:
  mixed_precision_dtype: float16
  enable_xla: true
