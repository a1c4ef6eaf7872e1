# Short form: --experiment=segment_instances --recipe=small. Copy this file, and add the keys that you change.
experiment: segment_instances
recipe: small
