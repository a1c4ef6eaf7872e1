"""Reads images with boxes: COCO JSON, Pascal VOC, YOLO text, TFRecords and TFDS."""

from official_ext.data.formats.detection.reader import read

__all__ = ["read"]
