# Fine-tunes the whole of DINOv2-base on one GPU. It has not been run on a GPU.
task:
  model:
    backbone: {type: dinov2, model_id: base, layer_decay: 0.8}
    decoder: {type: detail, filters: 256, fine_filters: 96}
  freeze_backbone: false
  backbone_learning_rate_scale: 0.05
  auto: {min_side: 448, max_side: 672, epochs: 40, min_steps: 2000, max_steps: 80000}
  augmentation: {scale: [0.6, 1.8], shift: 0.1, color: 0.3}
  train_data: {global_batch_size: 8}
trainer:
  optimizer_config:
    optimizer:
      adamw: {weight_decay_rate: 0.05}
    learning_rate:
      cosine: {initial_learning_rate: 1.0e-3}
runtime:
  mixed_precision_dtype: auto
  enable_xla: true
