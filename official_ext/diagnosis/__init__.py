"""What `official-ext doctor` tests. Only `stages` loads TensorFlow, and only in other processes."""
