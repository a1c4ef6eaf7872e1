"""From examples to the batches that TensorFlow gets."""
