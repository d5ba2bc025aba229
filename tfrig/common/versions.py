"""The versions that a run depends on, read without importing the packages."""

import platform
import sys
from importlib import metadata

from tfrig import __version__


def installed_versions() -> dict[str, str]:
    versions = {"tfrig": __version__, "python": platform.python_version()}
    for name, *others in (("tensorflow", "tensorflow-cpu"), ("keras",)):
        if found := first_installed(name, *others):
            versions[name] = found.version
    return versions


def first_installed(*names: str) -> metadata.Distribution | None:
    """Of distributions that hold the same package, the one that an import would find."""
    found = (each for folder in sys.path for name in names for each in metadata.distributions(name=name, path=[folder]))
    return next(found, None)
