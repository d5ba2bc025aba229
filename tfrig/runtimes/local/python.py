"""A Python that has TensorFlow, for the processes that tfrig starts on this machine."""

import os
import platform
import sys
from collections.abc import Sequence
from pathlib import Path

from tfrig.common.versions import installed_versions
from tfrig.host.console import say
from tfrig.host.paths import ASSETS, cache_folder
from tfrig.images.build import source_packages
from tfrig.images.requirements import install_requirements
from tfrig.images.wheels import cached_packages, lock_file, run_pip


def tensorflow_environment(*, cuda: bool = False, requirements: Path | None = None) -> dict[str, str]:
    """Variables with which ``sys.executable`` can import TensorFlow and tfrig.

    The user's own TensorFlow is used if there is one. If not, the locked one is installed in the cache, apart
    from their packages, so that none of their versions moves.
    """
    folders = [] if "tensorflow" in installed_versions() else [_locked_tensorflow(cuda)]
    if requirements:
        folders.append(install_requirements(requirements, lock_file(platform.machine(), cuda=cuda), None))
    if ASSETS.name != "_assets":  # a checkout, perhaps not installed, and perhaps not the current folder later
        folders += [package.parent for package in source_packages().values()]
    return {"PYTHONPATH": python_path(folders)}


def python_path(folders: Sequence[Path | str]) -> str:
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")]))


def _locked_tensorflow(cuda: bool) -> Path:
    lock = lock_file(platform.machine(), cuda=cuda)
    announcement = f"Installing TensorFlow (1.6 GB) in {cache_folder('packages')}, which takes a minute or two, once."

    def install(folder: Path) -> None:
        say(announcement)
        arguments = ("--no-deps", "--require-hashes", f"--requirement={lock}", f"--target={folder}")
        run_pip("install", *arguments, purpose="install TensorFlow")

    return cached_packages("tensorflow", lock.read_bytes() + sys.implementation.cache_tag.encode(), install)
