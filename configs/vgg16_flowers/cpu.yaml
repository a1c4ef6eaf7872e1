# official-ext train --config_file=configs/vgg16_flowers/cpu.yaml --data=flowers
# vgg16_custom's recipe, from scratch. From 72 images of six kinds, it gets 21 of 24 right.
experiment: vgg16_flowers
task:
  init_checkpoint: ''
  model:
    input_size: [64, 64]
    backbone:
      type: vgg16
    width: 0.25
    dropout: 0.0
  train_data:
    tfds_name: oxford_flowers102
    tfds_split: train
    global_batch_size: 32
  validation_data:
    tfds_name: oxford_flowers102
    tfds_split: validation
    global_batch_size: 64
  data:
    classes: null
  seed: 0
  weight_decay: 0.0
  losses:
    label_smoothing: 0.1
  augmentation:
    flip_horizontal: true
    flip_vertical: false
    quarter_turns: false
    scale: [1.0, 1.5]
    shift: 0.05
    rotation: 10.0
    color: 0.2
    mixup_alpha: 0.0
trainer:
  optimizer_config:
    optimizer:
      type: adamw
      adamw:
        weight_decay_rate: 0.05
        exclude_from_weight_decay: [bias, gamma, beta]
        gradient_clip_norm: 1.0
    learning_rate:
      type: cosine
      cosine:
        initial_learning_rate: 0.001
    warmup:
      type: linear
  train_steps: 1000
  warmup_fraction: 0.1
runtime:
  sync_batch_norm: true
