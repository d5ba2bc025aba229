"""A user's requirements file, installed beside the locked packages without moving any of them."""

import codecs
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from tfrig.common.errors import InputError, TfrigError
from tfrig.host.console import say
from tfrig.images.wheels import Platform, cached_packages, run_pip

_TENSORFLOWS = ("tensorflow", "tensorflow-cpu")


def requirements_key(file: Path) -> bytes:
    """Changes when the requirements do, and not when only a comment does."""
    lines = list(read_lines(file))
    wheels = [Path(line).read_bytes() for line in lines if line.endswith(".whl") and Path(line).is_file()]
    return b"\n".join([*map(str.encode, lines), *wheels])


def install_requirements(file: Path, lock: Path, platform: Platform | None) -> Path:
    """A cached folder with what ``file`` needs beyond ``lock``, for ``platform`` or else for this Python."""
    pinned = locked_versions(lock)
    wanted = beyond_the_lock(file, pinned)
    flags = platform.pip_flags() if platform else ["--only-binary=:all:"]

    def install(folder: Path) -> None:
        say(f"Downloading the packages of {file.name}")
        (folder / "tfrig-requirements.txt").write_text("\n".join(wanted) + "\n")
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            constraints = Path(scratch, "constraints.txt")
            constraints.write_text("".join(f"{name}=={version}\n" for name, version in pinned.items()))
            files = ("-r", folder / "tfrig-requirements.txt", "-c", constraints, "--dest", scratch)
            try:
                run_pip("download", *files, *flags, purpose=f"get wheels for {file}")
            except TfrigError as error:
                if "ResolutionImpossible" not in str(error):
                    raise
                conflict = next((line for line in str(error).splitlines() if "Cannot install" in line), "")
                raise InputError(
                    f"{file} conflicts with itself or with tfrig's TensorFlow {pinned['tensorflow']} and the packages "
                    f"that it is locked with ({lock}). {conflict.removeprefix('ERROR: ')} Loosen those pins."
                ) from None
            if new := [w for w in Path(scratch).glob("*.whl") if parse_wheel_filename(w.name)[0] not in pinned]:
                run_pip("install", "--no-deps", "--no-index", f"--target={folder}", *flags, *new, purpose="unpack them")

    inputs = requirements_key(file) + lock.read_bytes() + repr(platform or sys.implementation.cache_tag).encode()
    return cached_packages("requirements", inputs, install)


def locked_versions(lock: Path) -> dict[str, str]:
    pinned = dict(re.findall(r"^([\w.-]+)==(\S+)", lock.read_text(), re.MULTILINE))
    return pinned | dict.fromkeys(_TENSORFLOWS, next(pinned[name] for name in _TENSORFLOWS if name in pinned))


def beyond_the_lock(file: Path, pinned: dict[str, str]) -> list[str]:
    """The file's lines, without those that a locked package meets. One that it does not meet is refused."""
    lines = []
    for line in read_lines(file):
        try:
            requirement = Requirement(line)
        except InvalidRequirement:  # an option or a path, which pip will judge
            lines.append(line)
            continue
        version = pinned.get(canonicalize_name(requirement.name))
        if version is None:
            lines.append(line)
        elif requirement.marker and not requirement.marker.evaluate():
            continue
        elif requirement.url or version not in requirement.specifier:
            raise InputError(
                f"{file} asks for {line}, which conflicts with the {requirement.name} {version} that tfrig's "
                "TensorFlow is locked with. Loosen or remove that line."
            )
        elif requirement.extras and canonicalize_name(requirement.name) not in _TENSORFLOWS:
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
        elif (local := re.fullmatch(r"((?:-[cf]|--constraint|--find-links)[= ]+)?(.+)", line)) is not None:
            path = file.parent / local[2]
            is_path = (local[1] or line.endswith(".whl")) and path.exists()
            yield f"{local[1] or ''}{path.resolve()}" if is_path else line
