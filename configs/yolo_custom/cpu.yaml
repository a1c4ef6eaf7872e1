# Short form: --experiment=yolo_custom --recipe=cpu. Copy this file, and add the keys that you change.
experiment: yolo_custom
recipe: cpu
