# Short form: --experiment=yolo_coco --recipe=gpu. Copy this file, and add the keys that you change.
experiment: yolo_coco
recipe: gpu
