"""Keypoint detection: a detector whose objects each have a pose."""
