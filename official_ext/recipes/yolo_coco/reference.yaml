# Model Garden's scaled_yolo: CSP-Darknet-53 at 640 x 640, mosaic, Nesterov SGD, an EMA, 300 epochs.
# Only its first steps have been run, at a smaller batch. docs/reference/models.md lists how it differs.
recipe: yolo_custom/reference
task:
  model:
    anchors: [[12, 16], [19, 36], [40, 28], [36, 75], [76, 55], [72, 146], [142, 110], [192, 243], [459, 401]]
  train_data: {global_batch_size: 256}
