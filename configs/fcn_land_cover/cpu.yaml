# official-ext train --config_file=configs/fcn_land_cover/cpu.yaml --data=my_data
# A residual network on the logarithm of the bands. Mean IoU 0.478 on 3,275 Sentinel-2 patches.
experiment: fcn_land_cover
task:
  init_checkpoint: ''
  model:
    log_bands: true
    kernel_size: 1
    filters: 48
    decoder_filters: 48
    residual_blocks: 2
    batch_norm: true
    dropout: 0.0
  train_data:
    global_batch_size: 32
  validation_data:
    global_batch_size: 64
  data:
    classes: null
  seed: 0
  weight_decay: 0.0
  losses:
    class_weights: balanced
    dice_weight: 0.0
  ignore_label: 255
  augmentation:
    flip_horizontal: true
    flip_vertical: true
    quarter_turns: true
    gain: 0.1
    band_gain: 0.0
  bands: null
  label_key: landcover
  patch_size: 32
  scale: 1.0
  offset: 0.0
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
        initial_learning_rate: 0.004
    warmup:
      type: linear
  train_steps: 2000
  warmup_fraction: 0.05
runtime:
  sync_batch_norm: true
