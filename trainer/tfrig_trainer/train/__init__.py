"""The training loop and all that decides in it. Nothing here imports TensorFlow."""
