"""The same agents and trainer as pinned processes, which live for one command."""

from tfrig.runtimes.local.runtime import LocalRuntime as open_runtime

__all__ = ["open_runtime"]
