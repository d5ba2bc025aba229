"""Telling the user's files from libraries."""

from __future__ import annotations

import os
import re

#: A project's folder may hold its Python environment, and a home folder tfrig's cache.
_INSTALLED = re.compile(r"(^|/)(\.[^/]+|site-packages|dist-packages|lib/python3[^/]*|tfrig_ps)/")


class OwnCode:
    def __init__(self, *folders: str) -> None:
        self._prefixes = [folder.rstrip("/") + "/" for folder in folders]

    def name(self, path: str) -> str | None:
        """The file's path from the first of the user's folders that holds it, if it is theirs."""
        path = os.path.normpath(path)
        names = (path[len(prefix) :] for prefix in self._prefixes if path.startswith(prefix))
        return next((name for name in names if not _INSTALLED.search(name)), None)
