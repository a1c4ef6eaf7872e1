# Short form: --experiment=vgg16_custom --recipe=gpu. Copy this file, and add the keys that you change.
experiment: vgg16_custom
recipe: gpu
