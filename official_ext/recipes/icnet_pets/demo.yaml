# What `make demo` runs: a small ICNet from scratch on generated shapes. It downloads nothing.
task:
  data:
    path: demo
    classes: null
    demo_examples: 512
  model:
    input_size: [128, 128]
    backbone: {type: resnet, model_id: 10, width: 16, pretrained: null}
    pyramid_filters: 16
    fusion_filters: 32
  backbone_learning_rate_scale: 1.0
trainer:
  train_steps: 500
