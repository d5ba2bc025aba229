"""Where the nodes live. Each folder here that has ``open_runtime(project, file)`` is a value of TFRIG_RUNTIME."""
