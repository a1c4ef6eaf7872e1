"""Boxes and shapes."""
