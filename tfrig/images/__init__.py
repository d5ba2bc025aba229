"""The images, and the locked packages that they or a local process run on."""
