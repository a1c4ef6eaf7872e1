"""Threads and worker processes that decode images and make batches."""
