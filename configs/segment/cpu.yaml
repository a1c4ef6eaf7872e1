# Short form: --experiment=segment --recipe=cpu. Copy this file, and add the keys that you change.
experiment: segment
recipe: cpu
