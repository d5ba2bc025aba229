"""What every ps and worker runs: an agent that measures the node and starts its servers."""
