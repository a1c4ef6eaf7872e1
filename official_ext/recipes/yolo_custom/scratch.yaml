# A tiny CSP-Darknet with no pretrained weights: quick, and enough for objects that look much alike.
# AP 0.590 and AP50 0.896 on BCCD.
task:
  model:
    input_size: [320, 320]
    backbone: {type: darknet_tiny, pretrained: null}
  backbone_learning_rate_scale: 1.0
trainer:
  train_steps: 2000
  validation_interval: 200
