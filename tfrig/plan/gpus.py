"""Finds the host's NVIDIA GPUs, and decides which of them a cluster reserves."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pynvml

from tfrig.common.cuda import visible_uuids
from tfrig.common.errors import InputError, TfrigError
from tfrig.host.checks import Found


@dataclass(frozen=True)
class Gpu:
    index: int
    """As nvidia-smi numbers it on the host. A container renumbers its devices, so reserve by UUID."""
    uuid: str
    name: str


def list_gpus() -> list[Gpu]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise InputError(
            f"--gpus needs a working NVIDIA driver, and none was found ({error}).",
            advice="Install the driver and check it with nvidia-smi, or leave out --gpus.",
        ) from None
    try:
        gpus = []
        for index in range(pynvml.nvmlDeviceGetCount()):
            # The count includes devices that a batch scheduler keeps for other jobs.
            with contextlib.suppress(pynvml.NVMLError_NoPermission):
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                gpus.append(Gpu(index, pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)))
        return gpus
    except pynvml.NVMLError as error:
        raise TfrigError(
            f"The NVIDIA driver could not list its GPUs ({error}).", advice="Check them with nvidia-smi."
        ) from None
    finally:
        pynvml.nvmlShutdown()


def has_driver() -> bool:
    """Whether NVIDIA's driver is installed, working or not."""
    try:
        pynvml.nvmlInit()
        pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        return not isinstance(error, pynvml.NVMLError_LibraryNotFound)
    return True


def gpus_for(requested: str | None) -> list[Gpu]:
    """``select_gpus`` on this machine."""
    return select_gpus(requested, os.environ, list_gpus()) if requested and requested.strip() else []


def describe_gpus(gpus: Sequence[Gpu]) -> Found:
    return Found(f"{_label(gpus)}." if gpus else "None: there is no NVIDIA driver. Only --gpus needs one.")


def select_gpus(requested: str | None, environ: Mapping[str, str], present: Sequence[Gpu]) -> list[Gpu]:
    """The GPUs to reserve for `requested` (--gpus). Every index is the host's, whatever the limits hide."""
    if requested is None or not requested.strip():
        return []
    if not present:
        raise InputError(
            f"--gpus {requested} needs an NVIDIA GPU, and the driver reports none.",
            advice="Check with nvidia-smi, or leave out --gpus.",
        )
    gpus = _named_gpus("--gpus", requested, present)
    limits = [name for name in ("TFRIG_GPUS", "CUDA_VISIBLE_DEVICES") if name in environ]
    within = [_limit(name, environ, present) for name in limits]
    allowed = [gpu for gpu in present if all(gpu in limit for limit in within)]
    if requested.strip() == "all" and allowed:
        return allowed
    if refused := [gpu for gpu in gpus if gpu not in allowed]:
        settings = " and ".join(f"{name}={environ[name]!r}" for name in limits)
        advice = "choose among those" if allowed else "leave out --gpus"
        raise InputError(
            f"--gpus {requested} asks for {_label(refused)}, but with {settings} "
            f"{'only ' + _label(allowed) if allowed else 'no GPU'} may be used.",
            advice=f"Change {' or '.join(limits)}, or {advice}.",
        )
    return gpus


def _limit(variable: str, environ: Mapping[str, str], present: Sequence[Gpu]) -> list[Gpu]:
    text = environ[variable]
    if variable == "TFRIG_GPUS":
        return [] if text.strip() in ("", "-1") else _named_gpus(variable, text, present)
    visible = visible_uuids([gpu.uuid for gpu in present], environ)
    return [gpu for gpu in present if gpu.uuid in visible]


def _named_gpus(source: str, text: str, present: Sequence[Gpu]) -> list[Gpu]:
    if text.strip() == "all":
        return list(present)
    gpus = []
    for entry in text.split(","):
        if (gpu := _find(entry, present)) is None:
            raise InputError(
                f"{source} names {entry.strip()!r}, which identifies none of this machine's GPUs: {_label(present)}.",
                advice="Write all, or indexes or UUIDs from nvidia-smi -L with commas between.",
            )
        gpus.append(gpu)
    return list(dict.fromkeys(gpus))


def _find(entry: str, present: Sequence[Gpu]) -> Gpu | None:
    """The one GPU with this index or UUID prefix."""
    entry = entry.strip().lower()
    matches = [
        gpu
        for gpu in present
        if entry == str(gpu.index) or (entry.startswith("gpu-") and gpu.uuid.lower().startswith(entry))
    ]
    return matches[0] if len(matches) == 1 else None


def _label(gpus: Sequence[Gpu]) -> str:
    return ", ".join(f"GPU {gpu.index} ({gpu.name})" for gpu in gpus)
