"""Building the images. Each is tagged with a hash of its inputs, and is built only if the engine lacks that tag.

    base image -> TensorFlow layer -> node image (ps and workers)
                                   -> trainer image

The last two stay apart because a Compose file gives its services no command: the image's default command is all that
makes a container a node or the trainer. An edit of the trainer's source thus also leaves the nodes running.
"""

import contextlib
import hashlib
import importlib.util
import io
import logging
import marshal
import re
import sys
import tarfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

import docker
import filelock

from tfrig.common.errors import InputError, TfrigError
from tfrig.environments.base_image import find_base, held_base
from tfrig.environments.docker_api import (
    API_TIMEOUT_SECONDS,
    ENGINE_ERRORS,
    UNPRIVILEGED_UID,
    call_with_timeout,
    explanation,
    has_image,
    raise_if_error,
    run_python,
)
from tfrig.environments.wheels import OVERRIDES, PIP_TIMEOUT_SECONDS, Platform, download_wheels, lock_file
from tfrig.host.console import progress, say
from tfrig.host.paths import ASSETS, cache_folder

log = logging.getLogger(__name__)

BUILD_TIMEOUT_SECONDS = 1800
STEP_TIMEOUT_SECONDS = 1800
#: The flags of a .pyc file that is checked against its source's hash: https://peps.python.org/pep-0552/
_CHECKED_HASH_FLAGS = b"\3\0\0\0"

#: The variables of the TensorFlow layer. These and the steps below go into its tag, so any edit rebuilds it.
LAYER_VARIABLES = {
    "PATH": "/opt/venv/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "PYTHONPATH": "/opt/tfrig:/opt/tfrig/ps:/opt/tfrig/trainer",
    "PYTHONUNBUFFERED": "1",
    # These stand in for the passwd entry that the caller's uid does not have.
    "HOME": "/tmp",
    "USER": "tfrig",
}
#: The shell commands that make the layer, by the name that the user sees for each.
LAYER_STEPS = {
    # The headers serve only to compile custom ops. TensorFlow opens the CUDA libraries, if any, by name.
    "Installing the packages": """
        python3 -m venv /opt/venv
        /opt/venv/bin/pip install --quiet --disable-pip-version-check --no-cache-dir --no-compile \\
            --no-index --no-deps --find-links /wheels --require-hashes --requirement /wheels/lock.txt
        rm -r /opt/venv/lib/python3*/site-packages/tensorflow/include
        find /opt/venv/lib -type d -path '*/site-packages/nvidia/*/lib' >/etc/ld.so.conf.d/tfrig.conf
        ldconfig
    """,
    # Containers cannot write it later, and the official image ships its standard library without.
    "Compiling byte-code": """
        python -m compileall -q -j 0 /opt/venv/lib
        python -m compileall -qq -j 0 "$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')" || true
    """,
}


@dataclass(frozen=True)
class Images:
    """The tags of the TensorFlow layer, of the image for ps and workers, and of the trainer's image."""

    tensorflow: str
    node: str
    trainer: str


@dataclass(frozen=True)
class _Recipe:
    """The inputs of one image. Its files are read once, so an edit during the build cannot get the wrong tag."""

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
    """Return the images for the present sources, after building those that the engine lacks."""
    base = find_base(client)
    tensorflow = _tensorflow_tag(client, base, cuda)
    node_sources, trainer_sources = _sources()
    node = _Recipe("tfrig-node", tensorflow, _dockerfile("ps/Dockerfile") | node_sources, target="copied")
    trainer = _Recipe("tfrig-trainer", tensorflow, _dockerfile("trainer/Dockerfile") | trainer_sources, target="copied")
    tags = (tensorflow, node.tag, trainer.tag)
    if not all(has_image(client, tag) for tag in tags):
        with _build_lock():
            if not has_image(client, tensorflow):
                platform = platform_of(client, base)
                wheels = download_wheels(lock_file(platform.machine, cuda=cuda), platform)
                say(f"Building {tensorflow} (first time only, a few minutes)")
                build_layer(client, base, wheels, tensorflow)
            _build_absent(client, [node, trainer])
            if not cuda:
                for tag in tags:
                    repository = tag.partition(":")[0]
                    client.api.tag(tag, repository, "latest")  # for plain `docker compose` and `docker build`
    return Images(*tags)


def has_tensorflow(client: docker.DockerClient, *, cuda: bool) -> bool:
    """Return whether the TensorFlow layer, which takes minutes to build, is there."""
    base = held_base(client)
    return base is not None and has_image(client, _tensorflow_tag(client, base, cuda))


def _tensorflow_tag(client: docker.DockerClient, base: str, cuda: bool) -> str:
    machine = client.version()["Arch"]
    details = client.api.inspect_image(base)
    lock = lock_file(machine, cuda=cuda)
    if details["Architecture"] != machine:
        raise InputError(
            f"The base image {base} is for {details['Architecture']}, but the engine runs on {machine}.",
            advice="Remove it, or set TFRIG_BASE_IMAGE to one that matches.",
        )
    steps = repr([LAYER_VARIABLES, *LAYER_STEPS.values()]).encode()
    inputs = {"steps": steps, "lock": lock.read_bytes(), "overrides": OVERRIDES.read_bytes()}
    return _Recipe("tfrig-tensorflow", details["Id"], inputs).tag


def source_packages() -> dict[str, Path]:
    """Return the folder of each of tfrig's packages, without importing any."""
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
    """Return the files of the node image and of the trainer image, by their paths in the repository."""
    packages = source_packages()
    node = {"tfrig/__init__.py": (packages["tfrig"] / "__init__.py").read_bytes()}
    node |= _read_tree(packages["tfrig"] / "common", "tfrig/common")
    node |= _read_tree(packages["tfrig_ps"], "ps/tfrig_ps")
    node["ps/tfrig_keras.py"] = packages["tfrig_ps"].with_name("tfrig_keras.py").read_bytes()
    return node, node | _read_tree(packages["tfrig_trainer"], "trainer/tfrig_trainer")


def _read_tree(folder: Path, prefix: str) -> dict[str, bytes]:
    files = {}
    for path in folder.rglob("*"):
        relative = path.relative_to(folder)
        is_skipped = any(part == "__pycache__" or part.startswith(".") for part in relative.parts)
        if path.is_file() and not is_skipped:
            files[f"{prefix}/{relative.as_posix()}"] = path.read_bytes()
    return files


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
    """Return a .pyc file for each source, which saves a build step. Another Python version ignores them."""
    compiled = {}
    for name, source in files.items():
        path = PurePosixPath(name)
        if path.suffix != ".py":
            continue
        try:
            code = compile(source, name, "exec", dont_inherit=True, optimize=0)
        except SyntaxError:
            log.debug("%s does not compile, which its import will report", name, exc_info=True)
            continue
        header = importlib.util.MAGIC_NUMBER + _CHECKED_HASH_FLAGS + importlib.util.source_hash(source)
        pyc = path.parent / "__pycache__" / f"{path.stem}.{sys.implementation.cache_tag}.pyc"
        compiled[str(pyc)] = header + marshal.dumps(code)
    return compiled


def _write_context(context: IO[bytes], files: Mapping[str, bytes]) -> None:
    with tarfile.open(fileobj=context, mode="w") as archive:
        for name, content in sorted({**files, **_byte_code(files)}.items()):
            entry = tarfile.TarInfo(name)  # Root's and readable by all, whatever the file on the host is.
            entry.size = len(content)
            entry.mode = 0o644
            archive.addfile(entry, io.BytesIO(content))
    context.seek(0)


def _build_absent(client: docker.DockerClient, recipes: Sequence[_Recipe]) -> None:
    absent = [recipe for recipe in recipes if not has_image(client, recipe.tag)]
    if not absent:
        return
    tags = " and ".join(recipe.tag for recipe in absent)
    with progress(f"Building {tags}"), ThreadPoolExecutor() as pool:
        list(pool.map(partial(_build, client), absent))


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
        call_with_timeout(BUILD_TIMEOUT_SECONDS, build)
    except (OSError, *ENGINE_ERRORS) as error:
        reason = f"not done after {BUILD_TIMEOUT_SECONDS} s" if isinstance(error, TimeoutError) else error
        lines = re.sub(r"\x1b\[\d*m", "", "".join(output)).strip().splitlines()
        raise TfrigError(
            "\n".join([f"Could not build {recipe.tag}: {reason}", *lines[-15:]])
            + "\nFix the error above, or check the engine's disk space with `docker system df`."
        ) from error


def platform_of(client: docker.DockerClient, image: str) -> Platform:
    """Ask the image's own Python which wheels it can install."""
    try:
        answer = run_python(
            client, image, "import platform as p; print(p.machine(), p.python_version(), *p.libc_ver())"
        )
    except (TfrigError, *ENGINE_ERRORS) as error:
        answer = explanation(error)
    match answer.split():
        case [machine, python_version, "glibc", glibc]:
            return Platform(machine, python_version, glibc_minor=int(glibc.split(".")[1]))
    raise InputError(
        f"The base image {image} needs python3 and glibc, but asking for them gave: {answer.strip()}",
        advice="Set TFRIG_BASE_IMAGE to a Debian-based Python image, or unset it.",
    )


def build_layer(client: docker.DockerClient, base: str, wheels: Sequence[Path], tag: str) -> None:
    """Install the wheels on the base image, with no network, and save the result as ``tag``.

    This commits a container and uses no Dockerfile, so that the wheels can lie in a volume that goes with the
    container. The builder that the SDK drives could only copy them into a layer.
    """
    # The container ends and removes itself in time, even if this command is killed.
    container = client.containers.create(
        base,
        ["sleep", str(2 * STEP_TIMEOUT_SECONDS)],
        environment=LAYER_VARIABLES,
        user=f"{UNPRIVILEGED_UID}:{UNPRIVILEGED_UID}",
        working_dir="/tmp",
        mounts=[docker.types.Mount("/wheels", None)],
        network_mode="none",
        use_config_proxy=False,
        auto_remove=True,
    )

    def send_wheels() -> None:
        container.start()
        for wheel in wheels:
            container.put_archive("/wheels", _tar_stream(wheel))

    def run(script: str) -> None:
        status, output = container.exec_run(["sh", "-ec", script], user="root")
        if status:
            raise docker.errors.DockerException("\n".join(["", *output.decode(errors="replace").splitlines()[-15:]]))

    steps: dict[str, Callable[[], None]] = {
        "Copying the wheels to Docker": send_wheels,
        **{name: partial(run, script) for name, script in LAYER_STEPS.items()},
        "Saving the image": partial(container.commit, *tag.split(":"), changes='CMD ["python"]'),
    }
    client.api.timeout = STEP_TIMEOUT_SECONDS
    try:
        for number, (name, step) in enumerate(steps.items(), start=1):
            with progress(f"[{number}/{len(steps)}] {name}"):
                call_with_timeout(STEP_TIMEOUT_SECONDS, step)
    except (OSError, *ENGINE_ERRORS) as error:
        reason = f"not done after {STEP_TIMEOUT_SECONDS} s" if isinstance(error, TimeoutError) else explanation(error)
        raise TfrigError(
            f"Could not build {tag}. {name} failed: {reason}\n"
            "Fix that error, or check the engine's disk space with `docker system df`."
        ) from error
    finally:
        try:
            container.remove(force=True, v=True)
        except ENGINE_ERRORS:
            log.debug("The build's container was not removed, and will remove itself", exc_info=True)
        client.api.timeout = API_TIMEOUT_SECONDS


def _tar_stream(file: Path) -> Iterator[bytes]:
    """Yield a tar archive of one file in blocks, since the largest wheels should not be held in memory."""
    entry = tarfile.TarInfo(file.name)
    entry.size = file.stat().st_size
    yield entry.tobuf()
    with file.open("rb") as stream:
        yield from iter(partial(stream.read, 1 << 20), b"")
    padding = -entry.size % tarfile.BLOCKSIZE
    end_marker = 2 * tarfile.BLOCKSIZE
    yield bytes(padding + end_marker)
