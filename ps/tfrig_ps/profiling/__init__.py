"""Seeing inside a node's process, with py-spy and TensorFlow's profiler."""
