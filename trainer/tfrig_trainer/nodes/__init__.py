"""Finding the nodes, holding them, and knowing which are alive."""
