# Fine-tunes a ResNet-18 from ImageNet, for a model that is quick to serve.
task:
  model:
    backbone: {type: resnet, model_id: 18, pretrained: imagenet, frozen_level: 2}
    dilated: false
    decoder: {type: detail, filters: 64}
  freeze_backbone: false
  backbone_learning_rate_scale: 0.25
  auto: {min_side: 192, max_side: 300, side_multiple: 32, epochs: 8, min_steps: 600}
  augmentation: {scale: [0.7, 1.5], shift: 0.1, color: 0.3}
trainer:
  optimizer_config:
    optimizer:
      adamw: {weight_decay_rate: 0.05}
    learning_rate:
      cosine: {initial_learning_rate: 3.0e-3}
