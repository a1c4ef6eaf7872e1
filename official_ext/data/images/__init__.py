"""Decoding users' images and rasters, resizing them, and telling when two are one picture."""
