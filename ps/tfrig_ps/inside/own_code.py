"""Telling the user's files from libraries."""

from __future__ import annotations

import os
import re

#: A project's folder may hold its Python environment, and a home folder tfrig's cache.
_INSTALLED = re.compile(r"(^|/)(\.[^/]+|site-packages|dist-packages|lib/python3[^/]*)/")


class OwnCode:
    def __init__(self, folder: str) -> None:
        self._prefix = folder.rstrip("/") + "/"

    def name(self, path: str) -> str | None:
        """The file's path from the user's folder, if it is theirs."""
        path = os.path.normpath(path)
        name = path[len(self._prefix) :]
        return name if path.startswith(self._prefix) and not _INSTALLED.search(name) else None
