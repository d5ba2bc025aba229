"""A Python that has TensorFlow, for the processes that tfrig starts on this machine."""

import hashlib
import os
import platform
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from tfrig.common.errors import TfrigError
from tfrig.common.versions import installed_versions
from tfrig.console import say
from tfrig.containers.images import source_packages
from tfrig.paths import ASSETS, cache_folder
from tfrig.wheels import PIP_TIMEOUT_SECONDS, lock_file, run_pip


def tensorflow_environment(*, cuda: bool = False) -> dict[str, str]:
    """Variables with which ``sys.executable`` can import TensorFlow and tfrig.

    The user's own TensorFlow is used if there is one. If not, the locked one is installed in the cache, apart
    from their packages, so that none of their versions moves.
    """
    folders = [] if "tensorflow" in installed_versions() else [_locked_tensorflow(cuda)]
    if ASSETS.name != "_assets":  # a checkout, perhaps not installed, and perhaps not the current folder later
        folders += [package.parent for package in source_packages().values()]
    return {"PYTHONPATH": python_path(folders)}


def python_path(folders: Sequence[Path | str]) -> str:
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")]))


def install_once(name: str, inputs: bytes, announcement: str, *pip_arguments: str | Path) -> Path:
    """A cached folder of packages for this Python. It is there whole or not at all."""
    key = hashlib.sha256(inputs + sys.implementation.cache_tag.encode()).hexdigest()[:12]
    folder = cache_folder("packages") / f"{name}-{key}"
    try:
        with FileLock(f"{folder}.lock", timeout=PIP_TIMEOUT_SECONDS):
            if not folder.exists():
                say(announcement)
                partial = folder.with_suffix(".partial")
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                run_pip("install", "--no-deps", f"--target={partial}", *pip_arguments, purpose=f"install {name}")
                partial.rename(folder)
    except Timeout:
        raise TfrigError(f"Another tfrig command has been installing {name} for an hour. Stop it.") from None
    return folder


def _locked_tensorflow(cuda: bool) -> Path:
    lock = lock_file(platform.machine(), cuda=cuda)
    announcement = f"Installing TensorFlow in {cache_folder('packages')}, which takes a minute or two, once."
    return install_once("tensorflow", lock.read_bytes(), announcement, "--require-hashes", f"--requirement={lock}")
