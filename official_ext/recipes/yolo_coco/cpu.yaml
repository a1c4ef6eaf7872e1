# yolo_custom's recipe, to try COCO on a CPU. It is far too short for 80 classes, and has not been run on the whole set.
{}  # The experiment's defaults
