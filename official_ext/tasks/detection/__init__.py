"""Object detection with an anchor-based YOLO."""
