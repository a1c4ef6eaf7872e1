# Short form: --experiment=vgg16_cifar10 --recipe=cpu. Copy this file, and add the keys that you change.
experiment: vgg16_cifar10
recipe: cpu
