# Short form: --experiment=detect --recipe=cpu. Copy this file, and add the keys that you change.
experiment: detect
recipe: cpu
