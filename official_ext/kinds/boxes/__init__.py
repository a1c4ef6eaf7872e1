"""Objects with boxes."""
