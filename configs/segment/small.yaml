# Short form: --experiment=segment --recipe=small. Copy this file, and add the keys that you change.
experiment: segment
recipe: small
