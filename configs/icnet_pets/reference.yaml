# Short form: --experiment=icnet_pets --recipe=reference. Copy this file, and add the keys that you change.
experiment: icnet_pets
recipe: reference
