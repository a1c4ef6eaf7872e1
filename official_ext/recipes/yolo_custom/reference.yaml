# Model Garden's scaled_yolo: CSP-Darknet-53 at 640 x 640, mosaic, Nesterov SGD, an EMA, 300 epochs.
# Only its first steps have been run, at a smaller batch. docs/reference/models.md lists how it differs.
task:
  model:
    input_size: [640, 640]
    backbone: {type: darknet53, width: 64, pretrained: null}
    activation: mish
    neck_filters: [256, 512, 1024]
    neck_blocks: 2
    anchors_per_level: 3
    anchors: null  # Fitted to your boxes.
  augmentation:
    mosaic: 1.0
    mixup: 0.0
    mosaic_until: 1.0
    scale: [0.5, 1.5]
    shift: 0.1
    hue: 0.015
    saturation: 0.7
    brightness: 0.4
    min_visibility: 0.1
  losses: {anchor_threshold: 4.0}
  nms: {iou_threshold: 0.6, vote_threshold: null}
  bias_warmup_learning_rate: 0.1
  backbone_learning_rate_scale: 1.0
  weight_decay: 5.0e-4
  gradient_clip_norm: 10.0
  train_data:
    global_batch_size: 16  # The original's 256 would leave a small set too few updates.
trainer:
  epochs: 300
  warmup_fraction: 0.01
  optimizer_config:
    optimizer:
      type: sgd
      sgd: {momentum: 0.937, nesterov: true}
    learning_rate:
      cosine: {initial_learning_rate: 0.01, alpha: 0.2}
    ema: {average_decay: 0.9999}
runtime:
  mixed_precision_dtype: null
