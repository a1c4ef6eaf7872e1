"""Segmentation of multispectral rasters with a small fully convolutional network."""
