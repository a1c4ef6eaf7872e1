# The well-known two-layer network: Adam, batch 512, 100 epochs. Mean IoU 0.356 on 3,275 Sentinel-2 patches.
task:
  model:
    log_bands: false
    kernel_size: 5
    filters: 32
    decoder_filters: 16
    residual_blocks: 0
    batch_norm: false
  losses: {class_weights: null}
  augmentation: {flip_horizontal: false, flip_vertical: false, quarter_turns: false, gain: 0.0}
  train_data: {global_batch_size: 512}
trainer:
  epochs: 100
  optimizer_config:
    optimizer:
      type: adam
    learning_rate:
      type: constant
      constant: {learning_rate: 1.0e-3}
    warmup: {type: null}
    ema: null
