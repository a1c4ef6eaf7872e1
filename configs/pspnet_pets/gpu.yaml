# Short form: --experiment=pspnet_pets --recipe=gpu. Copy this file, and add the keys that you change.
experiment: pspnet_pets
recipe: gpu
