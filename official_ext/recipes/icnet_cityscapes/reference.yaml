# The ICNet paper's schedule: ResNet-50, SGD with polynomial decay, batch 16, 30,000 steps. It has not been run.
# It starts from ImageNet, trains on whole frames, and does not prune the network afterwards.
task:
  model:
    input_size: [1024, 2048]
    backbone: {type: resnet, model_id: 50}
    dilated: true
    last_level: 5
    pyramid_filters: 256
    fusion_filters: 128
    detail_filters: [32, 32, 64]
  losses: {dice_weight: 0.0, auxiliary_weight: 0.4}
  augmentation: {scale: [0.5, 2.0], shift: 0.0, rotation: 0.0, color: 0.0}
  backbone_learning_rate_scale: 1.0
  weight_decay: 1.0e-4
  train_data: {global_batch_size: 16}
  validation_data: {global_batch_size: 2}
trainer:
  train_steps: 30000
  steps_per_loop: 50
  optimizer_config:
    optimizer:
      type: sgd
      sgd: {momentum: 0.9}
    learning_rate:
      type: polynomial
      polynomial: {initial_learning_rate: 0.01, end_learning_rate: 0.0, power: 0.9}
    warmup: {type: null}
    ema: null
