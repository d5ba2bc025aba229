"""The locked wheels of the images, downloaded on the host so that a build needs no network."""

import hashlib
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from tfrig.common.errors import InputError, TfrigError
from tfrig.host.paths import ASSETS, cache_folder

PIP_TIMEOUT_SECONDS = 3600  # The CUDA wheels come to several GiB.

# The kernel, Docker and Windows each have their own names for these.
_MACHINES = {"x86_64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}


@dataclass(frozen=True)
class Platform:
    """Where wheels will be installed."""

    machine: str
    python_version: str
    glibc_minor: int

    def pip_flags(self) -> list[str]:
        # pip takes a manylinux_2_N tag literally, so each older glibc has to be named too.
        tags = [f"manylinux_2_{minor}" for minor in range(self.glibc_minor, 4, -1)] + ["manylinux2014"]
        return [
            "--only-binary=:all:",
            "--implementation=cp",
            f"--python-version={self.python_version}",
            *(f"--platform={tag}_{self.machine}" for tag in tags),
        ]


def lock_file(machine: str, *, cuda: bool) -> Path:
    """The hash-locked requirements for Linux on ``machine``, such as x86_64 or arm64."""
    name = _MACHINES.get(machine.lower())
    if name is None:
        raise TfrigError(f"TensorFlow has no wheels for {machine}. Use an x86-64 or arm64 machine.")
    if cuda and name != "x86_64":
        raise InputError(f"TensorFlow has CUDA wheels for x86-64 only, not {machine}. Run without GPUs.")
    return ASSETS / "locks" / f"image-{name}{'-cuda' if cuda else ''}.txt"


def download_wheels(lock: Path, platform: Platform) -> list[Path]:
    """The wheels of ``lock``. pip checks cached ones against their hashes, and fetches the rest."""
    key = hashlib.sha256(lock.read_bytes() + repr(platform).encode()).hexdigest()[:12]
    folder = cache_folder("wheels", f"{lock.stem}-{key}")
    run_pip(
        "download",
        "--no-deps",
        "--require-hashes",
        f"--requirement={lock}",
        f"--dest={folder}",
        *platform.pip_flags(),
        purpose=f"download the wheels for Python {platform.python_version} on {platform.machine}",
    )
    return sorted(folder.glob("*.whl"))


def cached_packages(name: str, inputs: bytes, fill: Callable[[Path], None]) -> Path:
    """A folder of packages that ``fill`` installs once. It is there whole or not at all."""
    folder = cache_folder("packages") / f"{name}-{hashlib.sha256(inputs).hexdigest()[:12]}"
    try:
        with FileLock(f"{folder}.lock", timeout=PIP_TIMEOUT_SECONDS):
            if not folder.exists():
                partial = folder.with_suffix(".partial")
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                fill(partial)
                partial.rename(folder)
    except Timeout:
        raise TfrigError(f"Another tfrig command has been installing {name} for an hour. Stop it.") from None
    return folder


def run_pip(*arguments: str | Path, purpose: str) -> None:
    """Runs this Python's pip quietly. ``purpose`` completes the sentence "pip could not ..."."""
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-input", "--quiet"]
    advice = "Check the free disk space, and pip's index and proxy settings (`pip config list`)."
    try:
        pip = subprocess.run(
            [*command, *arguments],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=PIP_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise TfrigError(f"pip could not {purpose} within {PIP_TIMEOUT_SECONDS} s. {advice}") from None
    if pip.returncode:
        last_lines = "\n".join(pip.stderr.strip().splitlines()[-8:])
        raise TfrigError(f"pip could not {purpose}:\n{last_lines}\n{advice}")
