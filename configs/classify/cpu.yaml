# Short form: --experiment=classify --recipe=cpu. Copy this file, and add the keys that you change.
experiment: classify
recipe: cpu
