# Short form: --experiment=detect --recipe=small. Copy this file, and add the keys that you change.
experiment: detect
recipe: small
