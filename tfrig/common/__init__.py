"""What the host, the nodes and the trainer all need. Nothing here imports TensorFlow or Docker."""
