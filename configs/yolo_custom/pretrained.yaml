# official-ext train --config_file=configs/yolo_custom/pretrained.yaml --data=PATH
# A ResNet-18 from ImageNet, for a few hundred varied photographs. Only its first steps have been run.
experiment: yolo_custom
task:
  model:
    input_size: [256, 256]
    backbone: {type: resnet, model_id: 18, pretrained: imagenet}
  backbone_learning_rate_scale: 0.1
trainer:
  train_steps: 1000
