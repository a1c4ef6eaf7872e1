# Short form: --experiment=pspnet_pets --recipe=reference. Copy this file, and add the keys that you change.
experiment: pspnet_pets
recipe: reference
