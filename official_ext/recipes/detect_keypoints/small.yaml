# Fine-tunes an EfficientNet-B0 from ImageNet, down to stride 16, for a model that is quick to serve.
task:
  model:
    backbone: {type: efficientnet_b0, frozen_level: 2}
    last_level: 4
  freeze_backbone: false
  backbone_learning_rate_scale: 0.2
  auto: {min_side: 320, max_side: 448, object_side: 24, epochs: 12, min_steps: 1800}
  distillation: {length: 2.5}
  augmentation: {rotation: 10}
trainer:
  optimizer_config:
    learning_rate:
      cosine: {initial_learning_rate: 3.0e-3}
runtime:
  mixed_precision_dtype: float32  # No gain from bfloat16 has been measured on depthwise convolutions.
