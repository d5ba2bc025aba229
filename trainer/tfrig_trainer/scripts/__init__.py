"""Running a user's script on the nodes."""
