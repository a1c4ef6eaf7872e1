# The well-known recipe: the full VGG16 with dropout, Adam, 50 epochs. It starts very slowly.
# Only its first steps have been run.
task:
  model: {input_size: [32, 32], width: 1.0, dropout: 0.5}
  losses: {label_smoothing: 0.0}
  augmentation: {flip_horizontal: false, scale: [1.0, 1.0], shift: 0.0, rotation: 0.0, color: 0.0}
  weight_decay: 0.0
  train_data: {global_batch_size: 128}
trainer:
  epochs: 50
  optimizer_config:
    optimizer:
      type: adam
    learning_rate:
      type: constant
      constant: {learning_rate: 1.0e-3}
    warmup: {type: null}
    ema: null
