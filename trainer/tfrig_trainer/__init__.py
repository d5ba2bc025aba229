"""The trainer: it finds the nodes, trains on them and records the run."""
