"""What a run measures and says, and its line to the host."""
