# Fine-tunes a ResNet-18 from ImageNet, for a model that is quick to serve.
task:
  model:
    backbone: {type: resnet, model_id: 18, pretrained: imagenet}
    dropout: 0.2
  freeze_backbone: false
  backbone_learning_rate_scale: 0.2
  auto: {min_side: 128, max_side: 192, side_multiple: 32, epochs: 5, min_steps: 200}
  losses: {label_smoothing: 0.1}
  train_data: {global_batch_size: 16}
trainer:
  warmup_fraction: 0.1
runtime:
  mixed_precision_dtype: auto
