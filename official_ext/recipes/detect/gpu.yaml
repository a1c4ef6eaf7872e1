# Fine-tunes the whole of DINOv2-base on one GPU. It has not been run on a GPU.
task:
  model:
    backbone: {type: dinov2, model_id: base, layer_decay: 0.8}
    decoder: {type: detail, filters: 256, fine_filters: 128}
  freeze_backbone: false
  backbone_learning_rate_scale: 0.05
  auto: {min_side: 512, max_side: 704, object_side: 48, large_object_side: null, epochs: 60, min_steps: 2000, max_steps: 100000}
  augmentation: {mosaic: 0.8, scale: [0.5, 1.6], saturation: 0.5, brightness: 0.3}
  train_data: {global_batch_size: 8}
trainer:
  optimizer_config:
    learning_rate:
      cosine: {initial_learning_rate: 1.0e-3}
    ema: {average_decay: 0.998, trainable_weights_only: false}
runtime:
  mixed_precision_dtype: auto
  enable_xla: true
