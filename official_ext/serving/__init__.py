"""Exports, their checks, and predictions. Nothing here knows a task by name."""
