"""A virtual environment with a user's requirements, made on the host for the Python that the script runs on.

It holds only what that base Python lacks or has in another version, and falls back on the base's packages for the
rest. With another TensorFlow it stands alone, since TensorFlow loads libraries from every copy on the import path.

uv does the work, since unlike pip it resolves for another Python and system. It is given pip's settings.
`packaging` is imported where it is used, so that commands which install nothing start sooner.
"""

import ast
import json
import logging
import os
import platform
import re
import stat
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from tfrig.common.errors import InputError, TfrigError
from tfrig.common.job import ScriptPython
from tfrig.common.run_folder import write_json
from tfrig.common.text import listed
from tfrig.environments.interpreter import TENSORFLOWS, Interpreter, normalized_name, tensorflow_in, versions_in
from tfrig.environments.wheels import PIP_TIMEOUT_SECONDS, Platform, cached_packages, minor_version, overrides_for
from tfrig.host.console import progress, say
from tfrig.host.paths import cache_folder, user_path
from tfrig.plan.requirements_file import Requirements

log = logging.getLogger(__name__)

#: The first release whose tf.keras is Keras 3.
_KERAS_3_SINCE = "2.16.0.dev0"
#: To build one of these from source would take minutes, and then most likely fail.
_LARGE_PACKAGES = {"numpy", "h5py", "grpcio", "ml-dtypes", "scipy"}

#: The minor versions of glibc that uv has a name for.
_GLIBCS = (17, 28, *range(31, 41))
_INDEX_OPTIONS = ("-i", "--index-url")
#: uv's variables for those of pip's settings that a requirements file cannot hold.
_UV_VARIABLES = {
    "cert": ["SSL_CERT_FILE"],
    "client-cert": ["SSL_CLIENT_CERT"],
    "proxy": ["HTTP_PROXY", "HTTPS_PROXY"],
    "keyring-provider": ["UV_KEYRING_PROVIDER"],
    "timeout": ["UV_HTTP_TIMEOUT"],
}


class UvFailed(TfrigError):
    """A call of uv failed. The message is uv's own."""

    def is_conflict(self) -> bool:
        return "No solution found" in str(self)

    def unbuilt(self) -> str | None:
        """Return the name of the package whose source could not be built, if that is what failed."""
        found = re.search(r"Failed to (?:download and )?build `([\w.-]+)==", str(self))
        return found[1] if found else None


class Contents(BaseModel):
    """What a virtual environment provides. One that stands alone uses none of its base's packages."""

    packages: dict[str, str]  # all that a script can import there, by version
    stands_alone: bool


@dataclass(frozen=True)
class Environment:
    """A virtual environment on the host, and the Python that it is for."""

    folder: Path
    contents: Contents
    base: Interpreter

    def python(self, seen_at: str) -> ScriptPython:
        """Return how nodes run this Python, given the path at which they see its folder."""
        has_own_tensorflow = tensorflow_in(self.contents.packages) != tensorflow_in(self.base.packages)
        versions = versions_in(self.contents.packages, self.base.version)
        return ScriptPython(executable=f"{seen_at}/bin/python", runs_servers=has_own_tensorflow, versions=versions)

    @property
    def is_compiled(self) -> bool:
        return _can_compile(self.base)


def install_requirements(requirements: Requirements, base: Interpreter, cuda: bool = False) -> Environment:
    """Return a virtual environment with the requirements, from the cache if it has been made before."""

    def install(folder: Path) -> None:
        try:
            with progress(f"Downloading the packages of {requirements.file.name}"):
                _Installer(requirements, base, cuda).into(folder)
        except UvFailed as error:
            raise _explain_failure(error, requirements.file, base) from None

    settings = [base.model_dump(), cuda]
    folder = cached_packages("environment", requirements.key + json.dumps(settings).encode(), install)
    contents = Contents.model_validate_json((folder / "contents.json").read_bytes())
    _say_changed_versions(requirements.file, contents, base)
    return Environment(folder, contents, base)


def _say_changed_versions(file: Path, contents: Contents, base: Interpreter) -> None:
    base_versions = _base_versions(base)
    changes = []
    for name, version in contents.packages.items():
        if contents.stands_alone and name not in TENSORFLOWS:
            continue
        if base_versions.get(name, version) != version:
            changes.append(f"{name} {version} in place of {base_versions[name]}")
    if changes:
        alone = " The script and the servers use only the packages from that file." if contents.stands_alone else ""
        say(f"{file.name} installs {listed(changes, 6)}.{alone}")


class _Installer:
    def __init__(self, requirements: Requirements, base: Interpreter, cuda: bool) -> None:
        self._requirements = requirements
        self._base = base
        self._cuda = cuda
        self._wanted = [line for line in requirements.lines if not _is_option(line)]
        options = [line for line in requirements.lines if _is_option(line)]
        wheels_only = _LARGE_PACKAGES.intersection(base.packages).union(TENSORFLOWS)
        self._uv = Uv(base.platform, options, wheels_only)

    def into(self, folder: Path) -> None:
        """Make ``folder`` a virtual environment with the requirements."""
        packages = _make_environment(folder, self._base)
        try:
            contents = self._fill(packages)
        except UvFailed as error:
            # A package's newest release may have only its source, where an older one has a wheel.
            name = error.unbuilt()
            if not name:
                raise
            self._uv.wheels_only.add(name)
            try:
                contents = self._fill(packages)
            except UvFailed:
                raise error from None
            say(f"The newest matching release of {name} could not be built, so an older wheel is used.")
        if not contents.stands_alone:
            lines = [f"import site; site.addsitedir({path!a})\n" for path in self._base.folders]
            (packages / "zz-base.pth").write_text("".join(lines))  # its name puts it after the projects' own
        write_json(folder / "contents.json", contents)
        _make_readable(folder)

    def _fill(self, packages: Path) -> Contents:
        """Resolve the requirements, and install into ``packages`` those that the base cannot provide."""
        pins = _base_versions(self._base)
        resolved = self._resolve_keeping_pins(pins)
        if resolved is None:
            resolved = self._resolve_freely(pins)
        in_base = tensorflow_in(self._base.packages)
        chosen = tensorflow_in(_versions(resolved))
        stands_alone = bool(chosen and in_base and chosen[1] != in_base[1])
        if not stands_alone:
            resolved = [line for line in resolved if not _is_provided(line, pins)]
        if resolved:
            self._install(resolved, packages)
        if chosen and stands_alone:
            self._add_keras_2(chosen[1], packages)
        inherited = {} if stands_alone else self._base.packages
        return Contents(packages=inherited | _installed(packages), stands_alone=stands_alone)

    def _add_keras_2(self, tensorflow_version: str, packages: Path) -> None:
        """Install tf-keras for --keras 2, without the TensorFlow that it would choose."""
        from packaging.version import Version

        if Version(tensorflow_version) < Version(_KERAS_3_SINCE) or "tf-keras" in _installed(packages):
            return
        try:
            self._install([f"tf-keras=={minor_version(tensorflow_version)}.*"], packages)
        except UvFailed as error:
            if not error.is_conflict():
                raise
            log.debug("tf-keras has no such release, which --keras 2 will report", exc_info=True)

    def _resolve_keeping_pins(self, pins: dict[str, str]) -> list[str] | None:
        """Resolve the requirements without changing a package of the base. Return None if that cannot be done."""
        from packaging.requirements import InvalidRequirement, Requirement

        markers = self._base.platform.markers() if self._base.platform else {}
        lines = []
        for line in self._wanted:
            try:
                requirement = Requirement(line)
            except InvalidRequirement:  # a path, or a mistake which uv will name
                lines.append(line)
                continue
            name = normalized_name(requirement.name)
            if requirement.marker and not requirement.marker.evaluate(markers):
                continue
            if name in pins and (requirement.url or not requirement.specifier.contains(pins[name], prereleases=True)):
                return None
            if name not in pins or (requirement.extras and name not in TENSORFLOWS):
                lines.append(line)
        try:
            return self._uv.resolve(lines, constraints=pins, overrides=overrides_for(self._base.version))
        except UvFailed as error:
            if not error.is_conflict():
                raise
            return None

    def _resolve_freely(self, pins: dict[str, str]) -> list[str]:
        """Resolve the requirements together with TensorFlow, keeping the base's versions where possible."""
        lines = list(self._wanted)
        resolved = self._uv.resolve(lines, preferred=pins)
        tensorflow = tensorflow_in(_versions(resolved)) or tensorflow_in(self._base.packages)
        if tensorflow:
            name, _ = tensorflow
            lines.append("tensorflow[and-cuda]" if self._cuda and name == "tensorflow" else name)
            if "tensorboard" in pins:
                lines.append("tensorboard")  # for tf.summary
        return self._uv.resolve(lines, preferred=pins)

    def _install(self, lines: Sequence[str], packages: Path) -> None:
        flags = ["--no-deps", f"--target={packages}"]
        if _can_compile(self._base):
            flags.append("--compile-bytecode")
        self._uv.run("install", [self._requirements.with_hashes(line) for line in lines], *flags)


def _make_environment(folder: Path, base: Interpreter) -> Path:
    """Make an empty virtual environment, and return its site-packages. The base may exist only in an image."""
    (folder / "bin").mkdir()
    for name in ("python", "python3"):
        (folder / "bin" / name).symlink_to(base.real_executable)
    home = Path(base.real_executable).parent
    (folder / "pyvenv.cfg").write_text(f"home = {home}\ninclude-system-site-packages = false\n")
    packages = folder / "lib" / f"python{minor_version(base.version)}" / "site-packages"
    packages.mkdir(parents=True)
    return packages


def _make_readable(folder: Path) -> None:
    """Let everyone read the folder, since containers may run as another user."""
    for path in [folder, *folder.rglob("*")]:
        if path.is_symlink():
            continue
        mode = path.stat().st_mode
        if not mode & stat.S_IROTH:
            path.chmod(mode | (0o055 if mode & stat.S_IXUSR else 0o044))


def _is_provided(line: str, pins: Mapping[str, str]) -> bool:
    return any(pins.get(name) == version for name, version in _versions([line]).items())


def _is_option(line: str) -> bool:
    return line.startswith("-") and not line.startswith(("-e", "--editable"))


def _can_compile(base: Interpreter) -> bool:
    """Return whether this Python's byte-code suits the base."""
    return minor_version(base.version) == minor_version(platform.python_version())


def _base_versions(base: Interpreter) -> dict[str, str]:
    """Return the base's packages. Its TensorFlow counts as both tensorflow and tensorflow-cpu."""
    versions = dict(base.packages)
    if tensorflow := tensorflow_in(base.packages):
        versions["tensorflow"] = versions["tensorflow-cpu"] = tensorflow[1]
    return versions


def _versions(lines: Sequence[str]) -> dict[str, str]:
    """Return the versions, by name, that lines of the form NAME==VERSION pin."""
    return dict(re.findall(r"^([\w.-]+)==([^\s;]+)", "\n".join(lines), re.MULTILINE))


def _installed(packages: Path) -> dict[str, str]:
    names = (path.stem.rpartition("-") for path in packages.glob("*.dist-info"))
    return {normalized_name(name): version for name, _, version in names}


def _explain_failure(error: UvFailed, file: Path, base: Interpreter) -> TfrigError:
    python = f"Python {base.version}{'' if base.is_host else ' on Linux'}"
    if "Couldn't parse" in str(error) or "Unexpected" in str(error).partition("\n")[0]:
        reason = re.sub(r"\A.*\n\s*(?:[Cc]aused by|cause):\s*", "", str(error))
        return InputError(f"{file} has an invalid requirement: {reason}\nCorrect that line.")
    if "Hash mismatch" in str(error):
        advice = "If the package is the right one, add the hash of its wheel for that Python."
        return InputError(f"A download for {python} does not have a hash that {file} lists.\n{error}\n{advice}")
    if error.is_conflict():
        advice = "Check the spelling of that package, and loosen or remove its pin."
        if re.search("ABI tag|Python>=|implementation tag", str(error)):
            advice = "That release is for another Python. Pin another, or run on an image that has it, with --image."
        return InputError(f"The requirements in {file} cannot be satisfied for {python}.\n{error}\n{advice}")
    if re.search(r"Failed to (download and )?build", str(error)):
        return TfrigError(
            f"{error.unbuilt() or 'A project'} of {file} has no wheel for {python}, and could not be built on this "
            f"machine:\n{error}\nFix that error, or install it in an image of yours and pass --image."
        )
    advice = "Check those lines, and pip's index and proxy settings (`pip config list`)."
    return TfrigError(f"The packages of {file} could not be installed:\n{error}\n{advice}")


class Uv:
    """Calls of `uv pip` for one platform and one requirements file."""

    def __init__(self, platform: Platform | None, options: Sequence[str], wheels_only: set[str]) -> None:
        """Take a requirements file's option lines, which override pip's settings, and the packages not to build."""
        self.wheels_only = wheels_only
        settings = pip_settings()
        earlier_indexes = [line for line in options if line.startswith(_INDEX_OPTIONS)][:-1]  # pip takes the last
        options = list(Counter(options) - Counter(earlier_indexes))
        self._options = [*options, *_index_options(settings, options)]
        self._flags = _uv_flags(platform, settings, options)
        self._environment = dict(os.environ)
        for name, variables in _UV_VARIABLES.items():
            if name in settings:
                self._environment |= dict.fromkeys(variables, settings[name])

    def resolve(
        self,
        requirements: Sequence[str],
        constraints: Mapping[str, str] | None = None,
        preferred: Mapping[str, str] | None = None,
        overrides: str = "",
    ) -> list[str]:
        """Return a pinned line for each package that is needed. Both mappings give versions by name."""
        if not requirements:
            return []
        with tempfile.TemporaryDirectory() as scratch:
            flags = ["--no-header", "--no-annotate"]
            # uv keeps the versions that its output file has, where it can.
            files = {
                "constraints": _as_requirements(constraints),
                "output-file": _as_requirements(preferred),
                "overrides": overrides,
            }
            for flag, text in files.items():
                Path(scratch, flag).write_text(text)
                flags.append(f"--{flag}={Path(scratch, flag)}")
            self.run("compile", requirements, *flags)
            return Path(scratch, "output-file").read_text().splitlines()

    def run(self, command: str, requirements: Sequence[str], *flags: str | Path) -> list[str]:
        """Run `uv pip COMMAND` on the requirements, and return the lines that it prints."""
        source = ["-"] if command == "compile" else ["--requirements=-"]
        flags += tuple(f"--only-binary={name}" for name in sorted(self.wheels_only))
        try:
            done = subprocess.run(
                [sys.executable, "-m", "uv", "pip", command, *source, *self._flags, *flags],
                input="\n".join([*self._options, *requirements]),
                env=self._environment,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=PIP_TIMEOUT_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise UvFailed(f"uv was not done after {PIP_TIMEOUT_SECONDS} s.") from None
        if done.returncode:
            raise UvFailed(done.stderr.strip())
        return done.stdout.splitlines()


def _uv_flags(platform: Platform | None, settings: dict[str, str], options: Sequence[str]) -> list[str]:
    flags = [
        "--no-config",
        "--quiet",
        "--system-certs",
        "--color=never",
        f"--cache-dir={cache_folder('uv')}",
        f"--python={sys.executable}",
        "--index-strategy=unsafe-best-match",  # the best version from any index, as pip takes
        "--no-sources",
    ]
    if platform:
        glibc = max((minor for minor in _GLIBCS if minor <= platform.glibc_minor), default=_GLIBCS[0])
        flags.append(f"--python-version={platform.python_version}")
        flags.append(f"--python-platform={platform.machine}-manylinux_2_{glibc}")
    # uv takes --trusted-host and --pre only as flags, and not as lines of a file.
    trusted = [line.replace("=", " ").split()[-1] for line in options if line.startswith("--trusted-host")]
    trusted += settings.get("trusted-host", "").split()
    flags += [f"--allow-insecure-host={host}" for host in trusted]
    if "--pre" in options or _is_on(settings, "pre"):
        flags.append("--prerelease=allow")
    return flags


def _as_requirements(versions: Mapping[str, str] | None) -> str:
    """Return a NAME==VERSION line for each package, except for the invalid versions that some systems use."""
    from packaging.version import VERSION_PATTERN

    is_valid = re.compile(VERSION_PATTERN, re.VERBOSE | re.IGNORECASE).fullmatch
    return "".join(f"{name}=={version}\n" for name, version in (versions or {}).items() if is_valid(version))


def pip_settings() -> dict[str, str]:
    """Return the settings that `pip install` would take from its files and from the environment."""
    command = [sys.executable, "-m", "pip", "config", "list"]
    try:
        lines = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout.splitlines()
    except subprocess.SubprocessError as error:  # going on could send the names of private packages to a public index
        raise UvFailed(f"pip's settings cannot be read: {getattr(error, 'stdout', None) or error}") from None
    pairs = [line.split("=", 1) for line in lines if "=" in line]
    settings: dict[str, str] = {}
    for section in ("global.", "install.", "download.", ":env:."):  # each overrides those before it
        for key, value in pairs:
            if key.startswith(section):
                name = key.removeprefix(section).removeprefix("default-")
                settings[name] = ast.literal_eval(value)
    if bundle := os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE"):
        settings.setdefault("cert", bundle)
    if settings.get("keyring-provider") not in (None, "disabled"):
        settings["keyring-provider"] = "subprocess"  # the only one that uv has
    if "timeout" in settings:
        settings["timeout"] = settings["timeout"].partition(".")[0]
    return settings


def _index_options(settings: dict[str, str], given: Sequence[str]) -> list[str]:
    """Return pip's indexes and links as lines of a requirements file that already has the ``given`` ones."""
    options = []
    for link in settings.get("find-links", "").split():
        if "://" in link:
            options.append(f"--find-links {link}")
        elif user_path(link).exists():  # pip passes over a folder that does not exist, where uv fails
            options.append(f"--find-links {user_path(link).resolve().as_uri()}")
    if "--no-index" in given or _is_on(settings, "no-index"):
        return [*options, "--no-index"]
    if not any(line.startswith(_INDEX_OPTIONS) for line in given):
        for name in ("index-url", "extra-index-url"):
            options += [f"--{name} {url}" for url in settings.get(name, "").split()]
    return options


def _is_on(settings: dict[str, str], name: str) -> bool:
    return settings.get(name, "").lower() in ("1", "true", "yes", "on")
