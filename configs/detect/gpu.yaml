# Short form: --experiment=detect --recipe=gpu. Copy this file, and add the keys that you change.
experiment: detect
recipe: gpu
