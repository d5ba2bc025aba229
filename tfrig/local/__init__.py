"""The runtime without Docker: the same agents and trainer as pinned processes, living for one command."""
