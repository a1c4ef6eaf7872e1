# official-ext train --config_file=configs/vgg16_cifar10/cpu.yaml --data=cifar10
# VGG16 at a quarter of its width. Accuracy 0.794 from a fifth of the training images.
experiment: vgg16_cifar10
task:
  init_checkpoint: ''
  model:
    input_size: [32, 32]
    backbone:
      type: vgg16
    width: 0.25
    dropout: 0.0
  train_data:
    tfds_name: cifar10
    tfds_split: train
    global_batch_size: 64
  validation_data:
    tfds_name: cifar10
    tfds_split: test
    global_batch_size: 250
  data:
    classes: null
  seed: 0
  weight_decay: 0.002
  losses:
    label_smoothing: 0.1
  augmentation:
    flip_horizontal: true
    flip_vertical: false
    quarter_turns: false
    scale: [1.0, 1.0]
    shift: 0.1
    rotation: 0.0
    color: 0.0
    mixup_alpha: 0.0
trainer:
  optimizer_config:
    optimizer:
      type: sgd
      sgd:
        nesterov: true
        momentum: 0.9
    learning_rate:
      type: cosine
      cosine:
        initial_learning_rate: 0.05
    warmup:
      type: linear
  train_steps: 2800
  warmup_fraction: 0.15
runtime:
  sync_batch_norm: true
