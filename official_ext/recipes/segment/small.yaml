# Fine-tunes an EfficientNet-B0 from ImageNet, for a model that is quick to serve.
task:
  model:
    backbone: {type: efficientnet_b0, frozen_level: 2}
    decoder: {type: detail, filters: 64, feature_dropout: 0.1}
  freeze_backbone: false
  backbone_learning_rate_scale: 0.17
  auto: {min_side: 192, max_side: 364, side_multiple: 32, epochs: 4, min_steps: 600}
  augmentation: {scale: [0.75, 1.4], shift: 0.1, rotation: 20.0, color: 0.35}
trainer:
  optimizer_config:
    optimizer:
      adamw: {weight_decay_rate: 0.05}
    learning_rate:
      cosine: {initial_learning_rate: 3.0e-3}
runtime:
  mixed_precision_dtype: float32  # No gain from bfloat16 has been measured on depthwise convolutions.
