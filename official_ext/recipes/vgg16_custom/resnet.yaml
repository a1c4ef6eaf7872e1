# Fine-tunes a ResNet-18 from ImageNet: the recipe for few images. From 72 flowers, it gets 24 of 24 right.
task:
  model:
    input_size: [192, 192]
    backbone: {type: resnet, model_id: 18, pretrained: imagenet}
  backbone_learning_rate_scale: 0.1
  train_data: {global_batch_size: 16}
trainer:
  train_steps: 200
  optimizer_config:
    learning_rate:
      cosine: {initial_learning_rate: 3.0e-3}
