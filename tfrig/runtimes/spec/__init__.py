"""Clusters that are started by hand: `tfrig server`, and training on a cluster spec."""
