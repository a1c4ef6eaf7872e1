# official-ext train --config_file=configs/yolo_custom/cpu.yaml --data=PATH
# YOLO on a ResNet-18 from ImageNet. AP 0.569 and AP50 0.879 on BCCD, in 15 minutes on two cores.
experiment: yolo_custom
task:
  init_checkpoint: ''
  model:
    input_size: [288, 288]
    backbone:
      model_id: 18
      width: 64
      pretrained: imagenet
      type: resnet
    activation: relu
    neck_filters: [64, 96, 128]
    neck_blocks: 1
    anchors_per_level: 3
    anchors: null
  train_data:
    global_batch_size: 4
  validation_data:
    global_batch_size: 16
  data:
    classes: null
  seed: 0
  backbone_learning_rate_scale: 0.2
  losses:
    box_weight: 5.0
    objectness_weight: 1.0
    class_weight: 1.0
    anchor_threshold: 2.5
  augmentation:
    mosaic: 0.7
    mixup: 0.0
    mosaic_until: 0.8
    flip_horizontal: true
    flip_vertical: false
    scale: [0.7, 1.4]
    shift: 0.1
    rotation: 0.0
    perspective: 0.0
    hue: 0.015
    saturation: 0.3
    brightness: 0.2
    min_visibility: 0.25
  nms:
    min_score: 0.001
    iou_threshold: 0.5
    vote_threshold: 0.55
    candidates: 3000
    max_detections: 100
  annotation_file: ''
trainer:
  optimizer_config:
    optimizer:
      type: adamw
      adamw:
        weight_decay_rate: 0.05
        exclude_from_weight_decay: [bias, gamma, beta]
        gradient_clip_norm: 1.0
    ema:
      average_decay: 0.99
      dynamic_decay: true
    learning_rate:
      type: cosine
      cosine:
        initial_learning_rate: 0.003
    warmup:
      type: linear
  train_steps: 900
  warmup_fraction: 0.05
