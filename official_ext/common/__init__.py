"""Small tools that every layer uses. Importing them does not import TensorFlow."""

__version__ = "0.1.0"
