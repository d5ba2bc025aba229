"""`tfrig bench`: tfrig beside its peers, on the same CPUs, in one run."""
