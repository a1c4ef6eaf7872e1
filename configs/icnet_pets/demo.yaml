# Short form: --experiment=icnet_pets --recipe=demo. Copy this file, and add the keys that you change.
experiment: icnet_pets
recipe: demo
