# A ResNet-50 from ImageNet at 640 x 640, for some thousands of images on one or more GPUs. It has not been run.
task:
  model:
    input_size: [640, 640]
    backbone: {type: resnet, model_id: 50, pretrained: imagenet}
    activation: swish
    neck_filters: [128, 256, 512]
    neck_blocks: 2
  augmentation: {mosaic: 1.0, mosaic_until: 0.9, scale: [0.5, 1.5], saturation: 0.7, brightness: 0.4}
  backbone_learning_rate_scale: 0.2
  train_data: {global_batch_size: 16}
trainer:
  train_steps: 20000
  steps_per_loop: 50
  optimizer_config:
    learning_rate:
      cosine: {initial_learning_rate: 1.0e-3}
    ema: {average_decay: 0.999}
runtime:
  mixed_precision_dtype: float16
