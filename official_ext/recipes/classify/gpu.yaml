# Fine-tunes the whole of DINOv2-base on one GPU. It has not been run on a GPU.
task:
  model:
    backbone: {type: dinov2, model_id: base, layer_decay: 0.75}
    dropout: 0.2
  freeze_backbone: false
  backbone_learning_rate_scale: 0.04
  auto: {max_side: 336, epochs: 20, min_steps: 600, max_steps: 100000}
  losses: {label_smoothing: 0.1}
  augmentation: {scale: [1.0, 2.0], color: 0.3}
  train_data: {global_batch_size: 32}
trainer:
  warmup_fraction: 0.1
  optimizer_config:
    learning_rate:
      cosine: {initial_learning_rate: 1.0e-3}
runtime:
  mixed_precision_dtype: auto
  enable_xla: true
