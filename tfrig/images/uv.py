"""Every call of uv, which unlike pip resolves for another Python and system. It is given pip's settings."""

import ast
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from packaging.version import VERSION_PATTERN

from tfrig.common.errors import TfrigError
from tfrig.host.paths import cache_folder, user_path
from tfrig.images.wheels import PIP_TIMEOUT_SECONDS, Platform

#: The minor versions of glibc that uv has a name for.
_GLIBCS = (17, 28, *range(31, 41))
_INDEX = ("-i", "--index-url")
#: uv's variables for those of pip's settings that a requirements file cannot hold.
_VARIABLES = {
    "cert": ["SSL_CERT_FILE"],
    "client-cert": ["SSL_CLIENT_CERT"],
    "proxy": ["HTTP_PROXY", "HTTPS_PROXY"],
    "keyring-provider": ["UV_KEYRING_PROVIDER"],
    "timeout": ["UV_HTTP_TIMEOUT"],
}


class UvFailed(TfrigError):
    """The message is uv's."""

    def is_conflict(self) -> bool:
        return "No solution found" in str(self)

    def unbuilt(self) -> str | None:
        """The package from an index whose source could not be built."""
        found = re.search(r"Failed to (?:download and )?build `([\w.-]+)==", str(self))
        return found[1] if found else None


class Uv:
    def __init__(self, platform: Platform | None, options: Sequence[str], wheels_only: set[str]) -> None:
        """``options`` are the lines of a requirements file that start with a dash. They come before pip's settings."""
        self.wheels_only = wheels_only
        settings = pip_settings()
        earlier_indexes = [line for line in options if line.startswith(_INDEX)][:-1]  # pip takes the last
        options = list((Counter(options) - Counter(earlier_indexes)).keys())
        self._options = [*options, *_index_options(settings, options)]
        self._environment = os.environ | {
            variable: settings[name]
            for name, variables in _VARIABLES.items()
            if name in settings
            for variable in variables
        }
        self._flags = ["--no-config", "--quiet", "--system-certs", "--color=never", f"--cache-dir={cache_folder('uv')}"]
        # As pip does, it takes the best version from any index.
        self._flags += [f"--python={sys.executable}", "--index-strategy=unsafe-best-match", "--no-sources"]
        if platform:
            glibc = max((minor for minor in _GLIBCS if minor <= platform.glibc_minor), default=_GLIBCS[0])
            self._flags += [f"--python-version={platform.python_version}"]
            self._flags += [f"--python-platform={platform.machine}-manylinux_2_{glibc}"]
        # uv takes these two as flags only.
        trusted = [line.replace("=", " ").split()[-1] for line in options if line.startswith("--trusted-host")]
        self._flags += [f"--allow-insecure-host={host}" for host in trusted + settings.get("trusted-host", "").split()]
        self._flags += ["--prerelease=allow"] * ("--pre" in options or _is_on(settings, "pre"))

    def resolve(
        self,
        requirements: Sequence[str],
        constraints: Mapping[str, str] | None = None,
        preferred: Mapping[str, str] | None = None,
        overrides: str = "",
    ) -> list[str]:
        """A line for each package that they need. Both mappings give versions by name."""
        if not requirements:
            return []
        with tempfile.TemporaryDirectory() as scratch:
            flags = ["--no-header", "--no-annotate"]
            # uv keeps the versions that its output file has, where it can.
            for flag, text in (
                ("constraints", _pinned(constraints)),
                ("output-file", _pinned(preferred)),
                ("overrides", overrides),
            ):
                Path(scratch, flag).write_text(text)
                flags.append(f"--{flag}={Path(scratch, flag)}")
            self.run("compile", requirements, *flags)
            return Path(scratch, "output-file").read_text().splitlines()

    def run(self, command: str, requirements: Sequence[str], *flags: str | Path) -> list[str]:
        """The lines that `uv pip COMMAND` prints."""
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


def _pinned(versions: Mapping[str, str] | None) -> str:
    """Without the odd versions that some systems give their own packages."""
    valid = re.compile(VERSION_PATTERN, re.VERBOSE | re.IGNORECASE).fullmatch
    return "".join(f"{name}=={version}\n" for name, version in (versions or {}).items() if valid(version))


def pip_settings() -> dict[str, str]:
    """What `pip install` would take from its files and from the environment."""
    command = [sys.executable, "-m", "pip", "config", "list"]
    try:
        listed = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout.splitlines()
    except subprocess.SubprocessError as error:  # going on could send the names of private packages to a public index
        raise UvFailed(f"pip's settings cannot be read: {getattr(error, 'stdout', None) or error}") from None
    pairs = [line.split("=", 1) for line in listed if "=" in line]
    settings = {
        key.removeprefix(section).removeprefix("default-"): ast.literal_eval(value)
        for section in ("global.", "install.", "download.", ":env:.")
        for key, value in pairs
        if key.startswith(section)
    }
    if bundle := os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE"):
        settings.setdefault("cert", bundle)
    if settings.get("keyring-provider") not in (None, "disabled"):
        settings["keyring-provider"] = "subprocess"  # the only one that uv has
    if "timeout" in settings:
        settings["timeout"] = settings["timeout"].partition(".")[0]
    return settings


def _index_options(settings: dict[str, str], given: Sequence[str]) -> list[str]:
    # pip passes over a folder of wheels that does not exist, where uv fails.
    links = [link for link in settings.get("find-links", "").split() if "://" in link or user_path(link).exists()]
    options = [f"--find-links {link if '://' in link else user_path(link).resolve().as_uri()}" for link in links]
    if "--no-index" in given or _is_on(settings, "no-index"):
        return [*options, "--no-index"]
    if not any(line.startswith(_INDEX) for line in given):
        for name in ("index-url", "extra-index-url"):
            options += [f"--{name} {url}" for url in settings.get(name, "").split()]
    return options


def _is_on(settings: dict[str, str], name: str) -> bool:
    return settings.get(name, "").lower() in ("1", "true", "yes", "on")
