"""What every part of the host needs: messages, text tables, paths and a project's state."""
