"""Object detection with YOLO, with anchors or without."""
