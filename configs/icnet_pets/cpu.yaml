# official-ext train --config_file=configs/icnet_pets/cpu.yaml --data=oxford_pet
# ICNet on a ResNet-18 from ImageNet. Mean IoU 0.757 on three breeds, in 4.4 minutes on two cores.
experiment: icnet_pets
task:
  init_checkpoint: ''
  model:
    input_size: [320, 320]
    type: icnet
    backbone:
      model_id: 18
      width: 64
      pretrained: imagenet
    dilated: false
    last_level: 4
    pyramid_filters: 32
    fusion_filters: 64
    detail_filters: [16, 32, 64]
    dropout: 0.0
  train_data:
    tfds_name: oxford_iiit_pet
    tfds_split: train
    global_batch_size: 8
  validation_data:
    tfds_name: oxford_iiit_pet
    tfds_split: test
    global_batch_size: 16
  data:
    classes: [pet, background, border]
  seed: 0
  backbone_learning_rate_scale: 0.5
  weight_decay: 0.0
  losses:
    class_weights: null
    dice_weight: 1.0
    auxiliary_weight: 0.4
  augmentation:
    flip_horizontal: true
    flip_vertical: false
    quarter_turns: false
    scale: [0.7, 1.5]
    shift: 0.1
    rotation: 20.0
    color: 0.35
trainer:
  optimizer_config:
    optimizer:
      type: adamw
      adamw:
        weight_decay_rate: 0.01
        exclude_from_weight_decay: [bias, gamma, beta]
        gradient_clip_norm: 1.0
    learning_rate:
      type: cosine
      cosine:
        initial_learning_rate: 0.002
    warmup:
      type: linear
  train_steps: 500
  warmup_fraction: 0.05
runtime:
  sync_batch_norm: true
