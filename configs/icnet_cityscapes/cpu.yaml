# Short form: --experiment=icnet_cityscapes --recipe=cpu. Copy this file, and add the keys that you change.
experiment: icnet_cityscapes
recipe: cpu
