# Short form: --experiment=icnet_binary --recipe=gpu. Copy this file, and add the keys that you change.
experiment: icnet_binary
recipe: gpu
