# Fine-tunes a ResNet-18 from ImageNet, for a model that is quick to serve.
task:
  model:
    backbone: {type: resnet, model_id: 18, pretrained: imagenet}
  freeze_backbone: false
  backbone_learning_rate_scale: 0.15
  auto: {min_side: 288, max_side: 384, object_side: 20, epochs: 12, min_steps: 900}
  augmentation: {mosaic: 0.7}
trainer:
  optimizer_config:
    learning_rate:
      cosine: {initial_learning_rate: 3.0e-3}
