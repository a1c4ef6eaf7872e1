# A medium CSP-Darknet from scratch on all of COCO, for one or more GPUs. It has not been run.
task:
  model:
    input_size: [640, 640]
    backbone: {type: darknet_medium, pretrained: null}
    activation: swish
    neck_filters: [192, 384, 768]
    neck_blocks: 2
  augmentation: {mosaic: 1.0, mixup: 0.1, mosaic_until: 0.95, scale: [0.5, 1.5], saturation: 0.7, brightness: 0.4}
  losses: {anchor_threshold: 4.0}
  nms: {iou_threshold: 0.6}
  backbone_learning_rate_scale: 1.0
  train_data: {global_batch_size: 64, stream: true}
trainer:
  epochs: 150
  warmup_fraction: 0.02
  steps_per_loop: 50
  # In one part, the batch's activations take about 17 GB. With several GPUs, or one of 24 GB, 1 is faster.
  gradient_accumulation_steps: 2
  optimizer_config:
    learning_rate:
      cosine: {initial_learning_rate: 1.0e-3, alpha: 0.01}
    ema: {average_decay: 0.9999}
runtime:
  mixed_precision_dtype: float16
  sync_batch_norm: false  # Its smallest maps are 20 x 20, so one GPU's share gives enough values.
