"""The loop's Exchange, as TensorFlow graphs and sessions."""
