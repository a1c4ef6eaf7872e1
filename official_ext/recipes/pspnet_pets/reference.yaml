# The well-known recipe: ResNet-50 from ImageNet at 128 x 128, flips, AdamW, 15 epochs.
# Only its first steps have been run, in which the loss falls.
task:
  model:
    input_size: [128, 128]
    backbone: {type: resnet, model_id: 50}
    dilated: true
    last_level: 5
    pyramid_filters: 128
  losses: {dice_weight: 0.0, auxiliary_weight: 0.4}
  augmentation: {scale: [1.0, 1.0], shift: 0.0, rotation: 0.0, color: 0.0}
  backbone_learning_rate_scale: 1.0
  train_data: {global_batch_size: 64}
trainer:
  epochs: 15
  optimizer_config:
    optimizer:
      type: adamw
      adamw: {weight_decay_rate: 1.0e-4, gradient_clip_norm: 0.0}
    learning_rate:
      type: constant
      constant: {learning_rate: 1.0e-3}
    warmup: {type: null}
    ema: null
runtime:
  mixed_precision_dtype: null
