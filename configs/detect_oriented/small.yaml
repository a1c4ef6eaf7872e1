# Short form: --experiment=detect_oriented --recipe=small. Copy this file, and add the keys that you change.
experiment: detect_oriented
recipe: small
