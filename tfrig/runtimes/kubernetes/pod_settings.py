"""Reading each service's settings from the Compose file, in the terms of a pod."""

import json
import math
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from tfrig.common.errors import InputError
from tfrig.common.result import Role
from tfrig.plan.compose_file import PACKAGED

EXTENSION = "x-kubernetes"
ROLES: tuple[Role, ...] = ("ps", "worker", "trainer")
_UNDERSTOOD = {
    "profiles",
    "scale",
    "cpuset",
    "cpus",
    "mem_limit",
    "shm_size",
    "environment",
    "deploy",
    "healthcheck",
    EXTENSION,
}
_SIZE_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}
_VARIABLE = re.compile(
    r"""\$(?:
        (?P<dollar>\$)
        | (?P<bare>\w+)
        | \{ (?P<braced>\w+) (?: (?P<operator>:?[-?]) (?P<default>[^}]*) )? \}
    )""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class Settings:
    """What the Compose file sets for the pods of one role."""

    cpus: float | None = None
    memory_bytes: int | None = None
    shm_bytes: int | None = None
    environment: dict[str, str] = field(default_factory=dict)
    #: The user's own fields of a pod.
    extension: dict[str, Any] = field(default_factory=dict)
    #: The names of settings that the user has added or changed, and that mean nothing to a pod.
    ignored: tuple[str, ...] = ()


def read_settings(path: Path) -> dict[Role, Settings]:
    """Return each role's settings, from a file that read_compose_file() has accepted."""
    document = yaml.safe_load(path.read_bytes())
    packaged = yaml.safe_load(PACKAGED.read_bytes())["services"]
    settings = {}
    for role in ROLES:
        try:
            settings[role] = _service_settings(document["services"][role], document.get(EXTENSION), packaged[role])
        except ValueError as error:
            raise InputError(f"In {path}, {role} has {error}.") from None
    return settings


def merged(base: Any, addition: Any) -> Any:
    """Return ``base`` with ``addition`` laid over it: maps are merged, lists joined, and other values replaced."""
    if isinstance(base, dict) and isinstance(addition, dict):
        return base | {key: merged(base.get(key), value) for key, value in addition.items()}
    if isinstance(base, list) and isinstance(addition, list):
        return base + addition
    return addition


def _service_settings(service: dict[str, Any], for_all: Any, packaged: dict[str, Any]) -> Settings:
    """Return one service's settings, given the file's own x-kubernetes and that service as tfrig ships it."""
    own = _interpolated({name: value for name, value in service.items() if name in _UNDERSTOOD - {"cpuset"}})
    deploy = _map("deploy", own.get("deploy"))
    resources = _map("deploy", deploy.get("resources"))
    limits = _map("deploy", resources.get("limits"))
    ignored = [name for name, value in service.items() if name not in _UNDERSTOOD and value != packaged.get(name)]
    if deploy not in ({}, {"resources": {"limits": limits}}):
        ignored.append("deploy, but for its limits")
    extension = merged(_map(EXTENSION, _interpolated(for_all)), _map(EXTENSION, own.get(EXTENSION)))
    _check_extension(extension)
    return Settings(
        cpus=_cpus(own.get("cpus", limits.get("cpus"))),
        memory_bytes=_bytes("mem_limit", own.get("mem_limit", limits.get("memory"))),
        shm_bytes=_bytes("shm_size", own.get("shm_size")),
        environment=_environment(own.get("environment")),
        extension=json.loads(json.dumps(extension, default=str)),  # YAML reads some words as dates
        ignored=tuple(ignored),
    )


def _check_extension(extension: dict[str, Any]) -> None:
    """Raise ValueError if a field of x-kubernetes that tfrig reads or adds to has the wrong type."""
    for name in ("volumes", "volumeMounts", "env", "tolerations"):
        items = extension.get(name, [])
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            raise ValueError(f"{name} in {EXTENSION} that is not a list of maps. Write it as in a pod")
    resources = _map(f"resources in {EXTENSION}", extension.get("resources"))
    _map(f"limits in {EXTENSION}", resources.get("limits"))


def _interpolated(value: Any) -> Any:
    """Replace $NAME, ${NAME}, ${NAME:-default} and ${NAME:?why} in every string, as Compose does."""

    def substitute(match: re.Match[str]) -> str:
        if match["dollar"]:
            return "$"
        name = match["bare"] or match["braced"]
        operator = match["operator"] or ""
        if name in os.environ and (os.environ[name] or not operator.startswith(":")):
            return os.environ[name]
        if not operator.endswith("-"):
            raise ValueError(f"the variable {name}, which is not set. Export it, or write ${{{name}:-DEFAULT}}")
        return match["default"]

    if isinstance(value, dict):
        return {key: _interpolated(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_interpolated, value))
    return _VARIABLE.sub(substitute, value) if isinstance(value, str) else value


def _map(name: str, value: Any) -> dict[str, Any]:
    """Return the setting as a dict, which is empty if it is unset. Raises ValueError if it is no map."""
    if not isinstance(value or {}, dict):
        raise ValueError(f"{name} {value!r}, which is not a map. Write its fields as NAME: VALUE")
    return dict(value or {})


def _cpus(value: Any) -> float | None:
    if value in (None, ""):
        return None
    if not re.fullmatch(r"\d*\.?\d+", str(value)) or not math.isfinite(float(value)):
        raise ValueError(f"cpus {value!r}. Write a number, such as 2")
    return float(value) or None


def _bytes(name: str, value: Any) -> int | None:
    if value in (None, ""):
        return None
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([kmgt]?)i?b?", str(value).lower())
    if not match:
        raise ValueError(f"{name} {value!r}. Write a size, such as 512m or 2g")
    number, unit = match.groups()
    return int(float(number) * _SIZE_UNITS[unit]) or None


def _environment(value: Any) -> dict[str, str]:
    """Return the variables of Compose's map or list. A name without a value takes the shell's, if that has one."""
    if isinstance(value, list):
        parts = [str(item).partition("=") for item in value]
        value = {name: text if equals else None for name, equals, text in parts}
    variables = {}
    for name, given in _map("environment", value).items():
        if given is None:
            given = os.environ.get(str(name))
        if isinstance(given, bool):
            variables[str(name)] = str(given).lower()
        elif given is not None:
            variables[str(name)] = str(given)
    return variables
