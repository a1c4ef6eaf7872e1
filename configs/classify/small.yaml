# Short form: --experiment=classify --recipe=small. Copy this file, and add the keys that you change.
experiment: classify
recipe: small
