# Short form: --experiment=segment --recipe=gpu. Copy this file, and add the keys that you change.
experiment: segment
recipe: gpu
