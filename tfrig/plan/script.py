"""Checking a request to run a user's script, before any node is touched, and describing it for the trainer."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from tfrig.common.errors import InputError, check_range
from tfrig.common.folder import RunFolder
from tfrig.common.job import POSITIVE, Job, Script
from tfrig.host.paths import escape_bytes, require_utf8, user_path
from tfrig.plan.needs import Mount, Needs

PLACES = ("chief", "workers", "all", "single")


@dataclass(frozen=True)
class ScriptPlan:
    path: Path
    arguments: Sequence[str]
    on: str
    keras: int
    environment: Mapping[str, str]
    volumes: Sequence[str]
    requirements: Path | None
    timeout_seconds: float | None
    profile: bool = True
    fail_on_hang: bool = False

    def __post_init__(self) -> None:
        for what, path in (("script", self.path), ("requirements file", self.requirements)):
            if path and not path.is_file():
                raise InputError(f"There is no {what} {path}. Check the path.")
        if self.on not in PLACES:
            raise InputError(f"--on is {self.on!r}. Choose {', '.join(PLACES[:-1])} or {PLACES[-1]}.")
        check_range("--keras", self.keras, 2, 3, "Choose 2 or 3.")
        check_range("--timeout", self.timeout_seconds, *POSITIVE, "Give a number of seconds above 0.")
        require_utf8("The path", self.path.resolve(), *[self.requirements.resolve()] if self.requirements else ())
        require_utf8("The argument", *self.arguments, *self.volumes)
        for name, value in self.environment.items():
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
                raise InputError(f"{name!r} cannot name a variable. Write -e NAME=value.")
            if escape_bytes(value) != value:  # which is not shown, since it may be a secret
                raise InputError(f"The value of {name} is not UTF-8, so the nodes cannot be given it. Convert it.")
            if name in ("TF_CONFIG", "CUDA_VISIBLE_DEVICES", "TFRIG_RUN_DIR", "TFRIG_TARGET"):
                raise InputError(f"tfrig sets {name} for each node. Leave it out, and use --workers, --ps or --gpus.")

    def needs(self) -> Needs:
        return Needs(
            code=self.path.resolve().parent,
            code_on_nodes=True,
            volumes=tuple(map(parse_volume, self.volumes)),
            requirements=self.requirements.resolve() if self.requirements else None,
            single=self.on == "single",
        )

    def lay_out(self, job: Job, folder: RunFolder, code: str | None) -> None:
        job.script = Script(
            path=f"{code}/{self.path.resolve().name}",
            arguments=list(self.arguments),
            on=self.on,
            environment=dict(self.environment) | ({"TF_USE_LEGACY_KERAS": "1"} if self.keras == 2 else {}),
            timeout_seconds=self.timeout_seconds,
            profile=self.profile,
            fail_on_hang=self.fail_on_hang,
        )
        job.result.config |= {
            "script": str(self.path.resolve()),
            "arguments": list(self.arguments),
            "on": self.on,
            "keras": self.keras,
            "profile": self.profile,
            "env": sorted(self.environment),  # never the values, which may be secrets
            "volumes": list(self.volumes),
            "requirements": str(self.requirements.resolve()) if self.requirements else None,
        }


def parse_variable(text: str) -> tuple[str, str]:
    """NAME=VALUE, or NAME alone for its value here."""
    name, equals, value = text.partition("=")
    if not name:
        raise InputError("-e names no variable. Write -e NAME=VALUE.")
    if not equals and name not in os.environ:
        raise InputError(f"-e {name} has no value, and is not set here. Write -e {name}=VALUE.")
    return name, value if equals else os.environ[name]


def parse_volume(text: str) -> Mount:
    """SOURCE[:TARGET][:ro|rw], as for Docker. Without a target, the nodes see it at the same path."""
    parts = text.split(":")
    mode = parts.pop() if len(parts) > 1 and parts[-1] in ("ro", "rw") else "rw"
    source = user_path(parts[0]).resolve()
    target = parts[1] if len(parts) > 1 else str(source)
    if len(parts) > 2 or not parts[0] or not PurePosixPath(target).is_absolute() or target == "/":
        raise InputError(f"{text!r} is not a volume. Write -v SOURCE:/TARGET, with :ro if it is only to be read.")
    if not source.exists():
        raise InputError(f"-v names {source}, which does not exist. Create it first.")
    require_utf8("The path", source)
    return Mount(source, target, read_only=mode == "ro")
