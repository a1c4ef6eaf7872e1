"""What `official-ext doctor` tests. It loads TensorFlow only in other processes."""
