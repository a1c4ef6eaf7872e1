# Short form: --experiment=vgg16_flowers --recipe=gpu. Copy this file, and add the keys that you change.
experiment: vgg16_flowers
recipe: gpu
