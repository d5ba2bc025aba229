"""The labs and the benchmark. Both use the API, on clusters of their own."""
