"""Tracking objects through video, and counting those that cross a line. It needs no TensorFlow."""
