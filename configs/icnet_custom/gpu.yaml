# Short form: --experiment=icnet_custom --recipe=gpu. Copy this file, and add the keys that you change.
experiment: icnet_custom
recipe: gpu
