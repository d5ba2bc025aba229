"""The folder of runs, and what can be read from a saved one."""
