"""The versions that a run depends on, read without importing the packages."""

import platform
from contextlib import suppress
from importlib import metadata

from tfrig import __version__


def installed_versions() -> dict[str, str]:
    versions = {"tfrig": __version__, "python": platform.python_version()}
    for distribution in ("tensorflow", "tensorflow-cpu", "keras"):
        with suppress(metadata.PackageNotFoundError):
            versions[distribution.removesuffix("-cpu")] = metadata.version(distribution)
    return versions
