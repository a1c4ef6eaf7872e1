"""Small tools that every layer uses. Importing them does not import TensorFlow."""
