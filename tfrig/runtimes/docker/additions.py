"""What a run adds to the Compose file's services: mounts, and a layer of the user's packages."""

import json
import os
import shutil
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from tfrig.common.errors import InputError
from tfrig.plan.needs import Mount
from tfrig.runtimes.docker.machine import Machine

#: For the copy that readable_copy() makes.
COPY_LIMIT_BYTES = 256 << 20
_NOT_COPIED = shutil.ignore_patterns(".*", "__pycache__", "runs", "venv", "node_modules")


class Additions(BaseModel):
    """For the nodes. They are recreated when this changes, since a container cannot gain a mount or a layer."""

    mounts: list[Mount] = []
    requirements: Path | None = None

    def if_still_there(self) -> "Additions":
        """Without whatever has been deleted since. Docker would create a missing folder, as root."""
        requirements = self.requirements if self.requirements and self.requirements.exists() else None
        return Additions(mounts=[mount for mount in self.mounts if mount.source.exists()], requirements=requirements)

    def write_override(self, folder: Path, machine: Machine, file: Path) -> Path:
        service = _mounting(self.mounts, machine, file)
        return write_override(folder / "nodes.json", {"ps": service, "worker": service})


def write_trainer_override(
    folder: Path, machine: Machine, file: Path, mounts: Sequence[Mount], cpus: str | None, gpus: str | None
) -> Path:
    trainer = _mounting(mounts, machine, file)
    if cpus:
        trainer["cpuset"] = cpus
    if gpus:
        devices = [{"driver": "nvidia", "device_ids": machine.device_ids(gpus.split(",")), "capabilities": ["gpu"]}]
        trainer["deploy"] = {"resources": {"reservations": {"devices": devices}}}
        trainer["environment"] = {"CUDA_VISIBLE_DEVICES": gpus}
    return write_override(folder / "trainer.json", {"trainer": trainer})


def readable_copy(code: Path, state: Path) -> Path:
    """The folder itself or, where it is root's alone and so closed to root's containers, a readable copy."""
    sources = [code, *code.glob("*.py")]
    if os.getuid() != 0 or all(path.stat().st_mode & stat.S_IROTH for path in sources if path.exists()):
        return code
    copy = state / "code"
    copy.mkdir(exist_ok=True)
    for entry in copy.iterdir():  # emptied, not replaced: running nodes have it mounted
        shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    copied_bytes = 0

    def copy_file(source: str, target: str) -> None:
        nonlocal copied_bytes
        if not Path(source).is_file():
            return
        copied_bytes += Path(source).stat().st_size
        if copied_bytes > COPY_LIMIT_BYTES:
            raise InputError(
                f"Containers do not run as root, so they cannot read {code}, and at over "
                f"{COPY_LIMIT_BYTES >> 20} MiB it is too large to copy. Make it readable with `chmod -R o+rX`."
            )
        shutil.copy(source, target)

    shutil.copytree(code, copy, ignore=_NOT_COPIED, copy_function=copy_file, dirs_exist_ok=True)
    for path in [copy, *copy.rglob("*")]:
        path.chmod(0o755 if path.stat().st_mode & stat.S_IXUSR else 0o644)
    return copy


def _mounting(mounts: Sequence[Mount], machine: Machine, file: Path) -> dict[str, Any]:
    volumes = [{"type": "bind", "source": str(m.source), "target": m.target, "read_only": m.read_only} for m in mounts]
    return {"volumes": volumes} | machine.mount_settings(file.read_bytes())


def write_override(path: Path, services: dict[str, Any]) -> Path:
    """JSON is YAML, and needs no care with quotes. Only a dollar sign means something to Compose."""
    path.write_text(json.dumps({"services": services}, indent=2, ensure_ascii=False).replace("$", "$$"), "utf-8")
    return path
