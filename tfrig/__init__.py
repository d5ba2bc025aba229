"""A real distributed TensorFlow cluster on one machine."""

__version__ = "0.1.0"
