"""A user's requirements file, installed beside the locked packages without moving any of them."""

import codecs
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from platform import python_version

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from tfrig.common.errors import InputError, TfrigError
from tfrig.host.console import progress, say
from tfrig.images.uv import Uv, UvFailed
from tfrig.images.wheels import Platform, cached_packages, locked_for, overrides_for

TENSORFLOWS = ("tensorflow", "tensorflow-cpu")
_WHEEL = r".+?\.whl(?=\s*($|[\[;]))"  # before any extras or marker


def requirements_key(file: Path) -> bytes:
    """Changes when the requirements do, and not when only a comment does."""
    lines = list(read_lines(file))
    paths = [Path(found[0]) for line in lines if (found := re.match(_WHEEL, line))]
    wheels = [path.read_bytes() for path in paths if path.is_file()]
    return b"\n".join([*map(str.encode, lines), *wheels])


def install_requirements(file: Path, lock: Path, platform: Platform | None) -> Path:
    """A cached folder with what ``file`` needs beyond ``lock``, for ``platform`` or else for this Python."""
    python = platform.python_version if platform else python_version()
    locked = locked_for(lock, python)
    pinned = locked_versions(locked)
    lines = beyond_the_lock(file, pinned, platform.markers() if platform else {})

    def install(folder: Path) -> None:
        uv = Uv(platform, [line for line in lines if line.startswith("-")])
        wanted = [line for line in lines if not line.startswith("-")]
        (folder / "tfrig-requirements.txt").write_text("\n".join(wanted) + "\n")
        if not wanted:
            return
        with tempfile.TemporaryDirectory() as scratch:
            constraints, overrides = Path(scratch, "constraints.txt"), Path(scratch, "overrides.txt")
            constraints.write_text("".join(f"{name}=={version}\n" for name, version in pinned.items()))
            overrides.write_text(overrides_for(python))
            flags = ["--no-header", "--no-annotate", *(f"--no-emit-package={name}" for name in pinned)]
            resolved = uv.run("compile", wanted, "--constraints", constraints, "--overrides", overrides, *flags)
        if resolved:
            uv.run("install", resolved, "--no-deps", "--link-mode=copy", f"--target={folder}")

    def install_or_explain(folder: Path) -> None:
        try:
            with progress(f"Downloading the packages of {file.name}"):
                install(folder)
        except UvFailed as error:
            if "Couldn't parse" in str(error) or "Unexpected" in str(error).partition("\n")[0]:
                reason = re.sub(r"\A.*\n\s*(?:[Cc]aused by|cause):\s*", "", str(error))
                raise InputError(f"{file} has a line that is no requirement: {reason}\nCorrect that line.") from None
            if "No solution found" not in str(error):
                advice = "Check those lines, and pip's index and proxy settings (`pip config list`)."
                raise TfrigError(f"The packages of {file} could not be installed:\n{error}\n{advice}") from None
            raise InputError(
                f"{file} cannot be met with wheels for Python {python}{' on Linux' if platform else ''} beside "
                f"tfrig's TensorFlow {pinned['tensorflow']} and the packages that it is locked with ({lock}).\n"
                f"{error}\nCheck the spelling of what this names, and loosen or remove its pin."
            ) from None

    inputs = requirements_key(file) + locked.encode() + repr(platform or sys.implementation.cache_tag).encode()
    return cached_packages("requirements", inputs, install_or_explain)


def locked_versions(locked: str) -> dict[str, str]:
    pinned = dict(re.findall(r"^([\w.-]+)==(\S+)", locked, re.MULTILINE))
    return pinned | dict.fromkeys(TENSORFLOWS, next(pinned[name] for name in TENSORFLOWS if name in pinned))


def beyond_the_lock(file: Path, pinned: dict[str, str], markers: dict[str, str]) -> list[str]:
    """The file's lines, without those that a locked package meets. One that it does not meet is refused.

    ``markers`` says how the Python that will run differs from this one.
    """
    lines = []
    for line in read_lines(file):
        if re.match(r"-e|--editable|[./]", line) and not re.match(_WHEEL, line):
            say(f"{file.name} has the line {line!r}, which is left out: only wheels are installed.")
            continue
        try:
            requirement = Requirement(line)
        except InvalidRequirement:  # an option or a path, which uv will judge
            lines.append(line)
            continue
        version = pinned.get(canonicalize_name(requirement.name))
        if version is None:
            lines.append(line)
        elif requirement.marker and not requirement.marker.evaluate(markers):
            continue
        elif requirement.url or version not in requirement.specifier:
            raise InputError(
                f"{file} asks for {line}, which conflicts with the {requirement.name} {version} that tfrig's "
                "TensorFlow is locked with. Loosen or remove that line."
            )
        elif requirement.extras and canonicalize_name(requirement.name) not in TENSORFLOWS:
            lines.append(line)  # for what the extras bring
    return lines


def read_lines(file: Path, depth: int = 0) -> Iterator[str]:
    """Logical lines, with included files read in and paths made absolute. Hashes are dropped."""
    if depth > 10 or not file.is_file():
        raise InputError(f"The requirements file {file} is missing, or includes itself. Check the -r lines.")
    content = file.read_bytes()
    utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell's `pip freeze >` writes
    text = re.sub(r"\\\r?\n", " ", content.decode("utf-16" if utf16 else "utf-8-sig", errors="replace"))
    for raw in text.splitlines():
        line = re.sub(r"(^|\s)#.*|\s--hash[= ]\S+", "", raw).strip()
        if included := re.fullmatch(r"(?:-r|--requirement)[= ]*(.+)", line):
            yield from read_lines(file.parent / included[1], depth + 1)
        elif local := re.fullmatch(r"((?:-[cf]|--constraint|--find-links)[= ]+)(.+)", line):
            path = file.parent / local[2]
            yield f"{local[1]}{path.resolve()}" if path.exists() else line
        elif (wheel := re.match(_WHEEL, line)) and (path := file.parent / wheel[0]).exists():
            yield f"{path.resolve()}{line[wheel.end() :]}"
        elif line:
            yield line
