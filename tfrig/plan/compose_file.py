"""Finding the Compose file, and reading what tfrig needs from it."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from tfrig.common.errors import InputError, check_range
from tfrig.host.paths import ASSETS, real_path, require_utf8
from tfrig.plan.request import MAX_REPLICAS, Shape

PACKAGED = ASSETS / "compose" / "compose.yaml"
#: The label that marks a Compose file, and its containers, as tfrig's. Its value is the owner's uid.
OWNER_LABEL = "tfrig.owner"
SIZE_LIMIT_BYTES = 1 << 20


@dataclass(frozen=True)
class ComposeFile:
    path: Path
    #: A hash of the file's text without its scales.
    settings_sha256: str
    scales: dict[str, int]
    #: A CPU list written out as the workers' ``cpuset``, which then is the pool.
    cpuset: str | None
    #: The workers' ``cpus``, if that is a plain number.
    worker_quota: float | None = None

    def counts(self, shape: Shape) -> tuple[int, int]:
        """Return the numbers of workers and ps tasks for a cluster that starts from nothing."""
        workers = shape.workers or self.scales["worker"]
        ps = self.scales["ps"] if shape.ps is None else shape.ps
        return workers, ps

    @property
    def is_in_site_packages(self) -> bool:
        """Return whether the file lies in site-packages, beside which nothing should be written."""
        return self.path == PACKAGED and ASSETS.name == "_assets"


def find_compose_file(name: str | None) -> Path:
    """Return the file that -f names, else compose/compose.yaml if that is tfrig's, else the packaged one."""
    if name is not None:
        path = Path(name)
        if not path.is_file():
            raise InputError(f"There is no Compose file {path}. Check the path given to -f.")
        return real_path(path)
    local = Path("compose/compose.yaml")
    return real_path(local) if local.is_file() and OWNER_LABEL.encode() in local.read_bytes() else PACKAGED


def read_compose_file(path: Path) -> ComposeFile:
    if path.stat().st_size > SIZE_LIMIT_BYTES:
        raise InputError(f"{path} is larger than 1 MiB, which is too large for a Compose file. Check -f.")
    require_utf8("The path", path)
    text = path.read_bytes()
    services = _read_services(path, text)
    cpuset = services["worker"].get("cpuset")
    quota = str(services["worker"].get("cpus"))
    is_written_out = cpuset not in (None, "") and "$" not in str(cpuset)
    return ComposeFile(
        path=path,
        settings_sha256=hashlib.sha256(re.sub(rb"scale:.*", b"", text)).hexdigest(),
        scales={"ps": _scale(path, "ps", services, minimum=0), "worker": _scale(path, "worker", services, minimum=1)},
        cpuset=str(cpuset) if is_written_out else None,
        worker_quota=float(quota) if re.fullmatch(r"\d*\.?\d+", quota) else None,
    )


def _read_services(path: Path, text: bytes) -> dict[str, Any]:
    """Return the file's services. Raise InputError unless it has tfrig's three."""
    try:
        document = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or (error if isinstance(error, ValueError) else "it is not text")
        raise InputError(f"{path} is not valid YAML{where}: {problem}. Correct that line.") from None
    services = document.get("services") if isinstance(document, dict) else None
    for name in ("ps", "worker", "trainer"):
        service = services.get(name) if isinstance(services, dict) else None
        if not isinstance(service, dict) or OWNER_LABEL not in str(service.get("labels")):
            raise InputError(f"{path} has no service {name} with the label {OWNER_LABEL}. Start from {PACKAGED}.")
    assert isinstance(services, dict)
    return services


def _scale(path: Path, name: str, services: dict[str, Any], minimum: int) -> int:
    scale = services[name].get("scale", 1)
    if type(scale) is not int or scale < minimum:
        raise InputError(f"{path} gives {name} the scale {scale!r}. Write a plain number, {minimum} or more.")
    check_range(f"The scale of {name} in {path}", scale, minimum, MAX_REPLICAS)
    return scale
