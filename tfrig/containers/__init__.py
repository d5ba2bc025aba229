"""The Docker runtime: engine, images and the Compose cluster."""
