# Short form: --experiment=segment_instances --recipe=cpu. Copy this file, and add the keys that you change.
experiment: segment_instances
recipe: cpu
