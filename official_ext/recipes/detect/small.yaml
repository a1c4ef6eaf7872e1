# Fine-tunes the first three stages of a ResNet-18 from ImageNet, for a model that is quick to serve.
task:
  model:
    backbone: {type: resnet, model_id: 18, pretrained: imagenet, frozen_level: 2}
    last_level: 4
  freeze_backbone: false
  backbone_learning_rate_scale: 0.15
  auto: {min_side: 320, max_side: 364, object_side: 24, epochs: 12, min_steps: 900}
  augmentation: {mosaic: 0.7}
trainer:
  optimizer_config:
    learning_rate:
      cosine: {initial_learning_rate: 3.0e-3}
