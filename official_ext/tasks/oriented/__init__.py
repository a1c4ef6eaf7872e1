"""Detection of boxes at any angle."""
