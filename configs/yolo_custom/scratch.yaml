# official-ext train --config_file=configs/yolo_custom/cpu.yaml --config_file=configs/yolo_custom/scratch.yaml --data=PATH
# The race against YOLO11n, with no pretrained weights. cpu.yaml uses none either, so this only validates more often.
experiment: yolo_custom
task:
  model:
    backbone: {type: darknet_tiny, pretrained: null}
trainer:
  validation_interval: 200
