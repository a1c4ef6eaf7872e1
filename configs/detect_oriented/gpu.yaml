# Short form: --experiment=detect_oriented --recipe=gpu. Copy this file, and add the keys that you change.
experiment: detect_oriented
recipe: gpu
