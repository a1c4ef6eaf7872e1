"""Finds the classes whose meaning a flip or a turn changes: by their names, and by measuring."""
