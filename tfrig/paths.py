"""Where tfrig finds its own files and keeps its cache."""

import os
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent

#: Holds compose/, locks/ and the Dockerfiles: inside the package when installed, else the checkout.
ASSETS = _PACKAGE / "_assets" if (_PACKAGE / "_assets").is_dir() else _PACKAGE.parent


def user_path(text: str) -> Path:
    """A path as typed. Unlike Path.expanduser(), this leaves the ~ of an unknown user as it is."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def cache_folder(*parts: str) -> Path:
    """A folder under the user's cache, created if it is missing."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tfrig", *parts)
    folder.mkdir(parents=True, exist_ok=True)
    return folder
