# Short form: --experiment=yolo_custom --recipe=reference. Copy this file, and add the keys that you change.
experiment: yolo_custom
recipe: reference
