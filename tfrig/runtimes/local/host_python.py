"""A Python that has TensorFlow, for the processes that tfrig starts on this machine."""

import ctypes
import os
import platform
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from tfrig.common.errors import TfrigError
from tfrig.common.versions import first_installed
from tfrig.environments.image_build import source_packages
from tfrig.environments.interpreter import TENSORFLOWS
from tfrig.environments.wheels import (
    PYTHONS,
    cached_packages,
    lock_file,
    locked_for,
    locked_versions,
    minor_version,
    packages_folder,
    run_pip,
)
from tfrig.host.machine_checks import Checks, Found, check_disk, require
from tfrig.host.paths import ASSETS, cache_folder

#: What installing the locked TensorFlow takes at its peak, by whether it has CUDA.
INSTALL_BYTES = {False: 2 << 30, True: 10 << 30}
CUDNN_LIBRARY = "libcudnn.so.9"


def check_python() -> Found:
    """Raise unless this Python can run the locked TensorFlow. Containers bring their own Python."""
    version = platform.python_version()
    kind = "free-threaded Python" if sysconfig.get_config_var("Py_GIL_DISABLED") else platform.python_implementation()
    text = f"{kind} {version} at {sys.executable}"
    dependents = "`make test`, `tfrig server` and runs without Docker"
    if kind != "CPython" or minor_version(version) not in PYTHONS:
        raise TfrigError(
            f"TensorFlow has no wheels for {text}, and {dependents} need it.",
            advice=f"Use Python {PYTHONS[0]} to {PYTHONS[-1]}, as in `make PYTHON=python{PYTHONS[-1]} test`.",
        )
    musl = "musl" in (sysconfig.get_config_var("HOST_GNU_TYPE") or "")
    if musl or (sys.platform, platform.machine()) == ("darwin", "x86_64"):
        raise TfrigError(
            f"TensorFlow has no wheels for {'musl' if musl else 'Intel Macs'}, and {dependents} need it.",
            advice="The commands on Docker work. For the rest, use Linux with glibc, or an arm64 Python on a Mac.",
        )
    return Found(f"{text}.")


def tensorflow_checks(cuda: bool) -> Checks:
    return {"python": lambda: _check_tensorflow(cuda), "disk": lambda: _check_room_to_install(cuda)}


def _check_tensorflow(cuda: bool) -> Found:
    """Check this Python, and say whether its own TensorFlow is used."""
    python = check_python().text
    installed = first_installed(*TENSORFLOWS)
    fallback = "tfrig uses a pinned release from its own cache."
    if not installed:
        return Found(f"{python} It has no TensorFlow, so {fallback}")
    if missing := _missing_requirement(cuda):
        advice = f"Your packages are not changed. To use them, install {missing}."
        return Found(f"{python} Its TensorFlow {installed.version} is not used: {fallback}", advice)
    return Found(f"{python} It has TensorFlow {installed.version}.")


def _check_room_to_install(cuda: bool) -> Found:
    needed = {Path.cwd(): 0}
    if _missing_requirement(cuda) and not packages_folder("tensorflow", _cache_key(cuda)).exists():
        needed[cache_folder()] = INSTALL_BYTES[cuda]
    return check_disk(needed)


def tensorflow_environment(*, cuda: bool = False) -> dict[str, str]:
    """Return the variables with which ``sys.executable`` can import TensorFlow and tfrig.

    The user's own TensorFlow is used if it suits. If not, the locked one is installed in the cache, apart
    from their packages, so that none of their versions moves.
    """
    require(tensorflow_checks(cuda))
    folders = [_locked_tensorflow(cuda)] if _missing_requirement(cuda) else []
    if ASSETS.name != "_assets":  # a checkout, perhaps not installed, and perhaps not the current folder later
        folders += [package.parent for package in source_packages().values()]
    return {"PYTHONPATH": python_path(folders)}


def python_path(folders: Sequence[Path | str]) -> str:
    """Return a PYTHONPATH with these folders ahead of the user's own."""
    entries = [str(folder) for folder in folders]
    if inherited := os.environ.get("PYTHONPATH"):
        entries.append(inherited)
    return os.pathsep.join(entries)


def _missing_requirement(cuda: bool) -> str | None:
    """Return what the user must install for their own TensorFlow to be used, or None.

    The trainer calls private APIs of TensorFlow, so it needs the locked minor release.
    """
    locked = {name: minor_version(version) for name, version in locked_versions(_locked_requirements(cuda)).items()}
    tensorflow = first_installed(*TENSORFLOWS)
    keras = first_installed("keras")
    is_that_release = tensorflow is not None and minor_version(tensorflow.version) == locked["tensorflow"]
    if not is_that_release or (cuda and not _has_cuda()):
        package = "tensorflow[and-cuda]" if cuda else "tensorflow"
        return f"{package}=={locked['tensorflow']}.*"
    if not keras or not SpecifierSet(f"~={locked['keras']}").contains(keras.version, prereleases=True):
        return f"keras~={locked['keras']}"
    return None


def _has_cuda() -> bool:
    """Return whether the user's TensorFlow is a CUDA build with NVIDIA's libraries, from pip or from the system."""
    tensorflow = first_installed(*TENSORFLOWS)
    if not tensorflow or canonicalize_name(tensorflow.name) == "tensorflow-cpu":
        return False
    if first_installed("nvidia-cudnn-cu12"):
        return True
    try:
        ctypes.CDLL(CUDNN_LIBRARY)
    except OSError:
        return False
    return True


def _locked_requirements(cuda: bool) -> str:
    return locked_for(lock_file(platform.machine(), cuda=cuda), platform.python_version())


def _cache_key(cuda: bool) -> bytes:
    return (_locked_requirements(cuda) + sys.implementation.cache_tag).encode()


def _locked_tensorflow(cuda: bool) -> Path:
    """Return the cached folder that holds the locked TensorFlow, and install it there the first time."""
    step = f"Installing TensorFlow in {cache_folder('packages')} (first time only, a minute or two)"
    return cached_packages(
        "tensorflow",
        _cache_key(cuda),
        lambda folder: run_pip(step, _locked_requirements(cuda), "install", f"--target={folder}"),
    )
