# Short form: --experiment=yolo_custom --recipe=scratch. Copy this file, and add the keys that you change.
experiment: yolo_custom
recipe: scratch
