# Short form: --experiment=classify --recipe=gpu. Copy this file, and add the keys that you change.
experiment: classify
recipe: gpu
