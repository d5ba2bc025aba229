"""Builds the images. Each is tagged with a hash of what goes into it, and built only when absent."""

import contextlib
import hashlib
import importlib.util
import io
import marshal
import re
import sys
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

import docker
import filelock

from tfrig.common.errors import InputError, TfrigError
from tfrig.host.console import progress, say
from tfrig.host.paths import ASSETS, cache_folder
from tfrig.images import tensorflow_layer
from tfrig.images.base import find_base, has_image, held_base
from tfrig.images.calls import within
from tfrig.images.engine import ENGINE_ERRORS, raise_if_error
from tfrig.images.wheels import OVERRIDES, PIP_TIMEOUT_SECONDS, download_wheels, lock_file

BUILD_TIMEOUT_SECONDS = 1800


@dataclass(frozen=True)
class Images:
    """The tags of the shared layer, of the image for ps and workers, and of the trainer's."""

    tensorflow: str
    node: str
    trainer: str


@dataclass(frozen=True)
class _Recipe:
    """One image. Its files are read once, so an edit during the build cannot get under the wrong tag."""

    repository: str
    parent: str
    files: Mapping[str, bytes]
    target: str | None = None

    @property
    def tag(self) -> str:
        digest = hashlib.sha256(self.parent.encode())
        for name, content in sorted(self.files.items()):
            digest.update(f"\0{name}\0{len(content)}\0".encode() + content)
        return f"{self.repository}:{digest.hexdigest()[:12]}"


def ensure_images(client: docker.DockerClient, *, cuda: bool) -> Images:
    """The images for the present sources, after building those that the engine lacks."""
    base = find_base(client)
    tensorflow = _tensorflow_tag(client, base, cuda)
    node_sources, trainer_sources = _sources()
    node = _Recipe("tfrig-node", tensorflow, _dockerfile("ps/Dockerfile") | node_sources, target="copied")
    trainer = _Recipe("tfrig-trainer", tensorflow, _dockerfile("trainer/Dockerfile") | trainer_sources, target="copied")
    tags = (tensorflow, node.tag, trainer.tag)
    if not all(has_image(client, tag) for tag in tags):
        with _build_lock():
            if not has_image(client, tensorflow):
                platform = tensorflow_layer.platform_of(client, base)
                wheels = download_wheels(lock_file(platform.machine, cuda=cuda), platform)
                say(f"Building {tensorflow}, which takes a few minutes, once")
                tensorflow_layer.build_layer(client, base, wheels, tensorflow)
            _build_absent(client, [node, trainer])
            for tag in () if cuda else tags:
                client.api.tag(tag, tag.partition(":")[0], "latest")
    return Images(*tags)


def has_tensorflow(client: docker.DockerClient, *, cuda: bool) -> bool:
    """Whether the long first build is done."""
    base = held_base(client)
    return base is not None and has_image(client, _tensorflow_tag(client, base, cuda))


def _tensorflow_tag(client: docker.DockerClient, base: str, cuda: bool) -> str:
    machine, details = client.version()["Arch"], client.api.inspect_image(base)
    lock = lock_file(machine, cuda=cuda)
    if details["Architecture"] != machine:
        raise InputError(
            f"The base image {base} is for {details['Architecture']}, but the engine runs on {machine}.",
            advice="Remove it, or set TFRIG_BASE_IMAGE to one that matches.",
        )
    steps = repr([tensorflow_layer.ENVIRONMENT, *tensorflow_layer.STEPS.values()]).encode()
    inputs = {"steps": steps, "lock": lock.read_bytes(), "overrides": OVERRIDES.read_bytes()}
    return _Recipe("tfrig-tensorflow", details["Id"], inputs).tag


def source_packages() -> dict[str, Path]:
    """The folder of each of our packages, in a checkout or an installed copy. None is imported."""
    folders = {}
    for name in ("tfrig", "tfrig_ps", "tfrig_trainer"):
        spec = importlib.util.find_spec(name)
        if spec is None or spec.origin is None:
            raise TfrigError(f"The package {name} is missing from this Python. Install tfrig again.")
        folders[name] = Path(spec.origin).parent
    return folders


def _dockerfile(name: str) -> dict[str, bytes]:
    return {"Dockerfile": (ASSETS / name).read_bytes()}


def _sources() -> tuple[dict[str, bytes], dict[str, bytes]]:
    """The files of the node image and of the trainer image, by their paths in the repository."""
    packages = source_packages()
    node = {"tfrig/__init__.py": (packages["tfrig"] / "__init__.py").read_bytes()}
    node |= _read_tree(packages["tfrig"] / "common", "tfrig/common")
    node |= _read_tree(packages["tfrig_ps"], "ps/tfrig_ps")
    return node, node | _read_tree(packages["tfrig_trainer"], "trainer/tfrig_trainer")


def _read_tree(folder: Path, prefix: str) -> dict[str, bytes]:
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {
        f"{prefix}/{path.as_posix()}": (folder / path).read_bytes()
        for path in paths
        if not any(part == "__pycache__" or part.startswith(".") for part in path.parts)
    }


@contextlib.contextmanager
def _build_lock() -> Iterator[None]:
    lock = filelock.FileLock(cache_folder() / "images.lock")
    timeout_seconds = PIP_TIMEOUT_SECONDS + BUILD_TIMEOUT_SECONDS
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        say("Waiting for another tfrig command, which is building images")
        try:
            lock.acquire(timeout=timeout_seconds)
        except filelock.Timeout:
            raise TfrigError(
                f"Another tfrig command has held {lock.lock_file} for {timeout_seconds} s. Stop it and retry."
            ) from None
    try:
        yield
    finally:
        lock.release()


def _byte_code(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Hash-checked .pyc files (PEP 552). They save a build step; another Python version ignores them."""
    compiled = {}
    for name, source in files.items():
        path = PurePosixPath(name)
        if path.suffix == ".py":
            with contextlib.suppress(SyntaxError):  # The import will report it.
                code = marshal.dumps(compile(source, name, "exec", dont_inherit=True, optimize=0))
                header = importlib.util.MAGIC_NUMBER + b"\3\0\0\0" + importlib.util.source_hash(source)
                pyc = path.parent / "__pycache__" / f"{path.stem}.{sys.implementation.cache_tag}.pyc"
                compiled[str(pyc)] = header + code
    return compiled


def _write_context(context: IO[bytes], files: Mapping[str, bytes]) -> None:
    with tarfile.open(fileobj=context, mode="w") as archive:
        for name, content in sorted({**files, **_byte_code(files)}.items()):
            entry = tarfile.TarInfo(name)  # Root's and readable by all, whatever the file on the host is.
            entry.size, entry.mode = len(content), 0o644
            archive.addfile(entry, io.BytesIO(content))
    context.seek(0)


def _build_absent(client: docker.DockerClient, recipes: Sequence[_Recipe]) -> None:
    if absent := [recipe for recipe in recipes if not has_image(client, recipe.tag)]:
        with progress(f"Building {' and '.join(recipe.tag for recipe in absent)}"), ThreadPoolExecutor() as pool:
            list(pool.map(lambda recipe: _build(client, recipe), absent))


def _build(client: docker.DockerClient, recipe: _Recipe) -> None:
    output: list[str] = []

    def build() -> None:
        with io.BytesIO() as context:
            _write_context(context, recipe.files)
            for event in client.api.build(
                fileobj=context,
                custom_context=True,
                tag=recipe.tag,
                target=recipe.target,
                buildargs={"TENSORFLOW_IMAGE": recipe.parent},
                network_mode="none",
                use_config_proxy=False,
                rm=True,
                forcerm=True,
                decode=True,
            ):
                output.append(event.get("stream", ""))
                raise_if_error(event)

    try:
        within(BUILD_TIMEOUT_SECONDS, build)
    except (OSError, *ENGINE_ERRORS) as error:
        reason = f"not done after {BUILD_TIMEOUT_SECONDS} s" if isinstance(error, TimeoutError) else error
        lines = re.sub(r"\x1b\[\d*m", "", "".join(output)).strip().splitlines()
        raise TfrigError(
            "\n".join([f"Could not build {recipe.tag}: {reason}", *lines[-15:]])
            + "\nFix what these lines name, or check the engine's disk space with `docker system df`."
        ) from error
