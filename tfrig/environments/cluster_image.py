"""Getting an image from the engine to a cluster: through TFRIG_REGISTRY, or by the command in TFRIG_LOAD_IMAGE."""

import hashlib
import os
import re
import shlex
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import docker

from tfrig.common.errors import InputError, TfrigError, Unavailable
from tfrig.environments.base_image import BOOTSTRAPPED, OFFICIAL
from tfrig.environments.docker_api import (
    ENGINE_ERRORS,
    call_with_timeout,
    connect,
    explanation,
    has_image,
    raise_if_error,
)
from tfrig.environments.image_build import ensure_images
from tfrig.environments.interpreter import packed_archive
from tfrig.host.console import progress, say
from tfrig.host.machine_checks import Found
from tfrig.host.paths import cache_folder

REGISTRY = "TFRIG_REGISTRY"
LOAD = "TFRIG_LOAD_IMAGE"
UPLOAD_TIMEOUT_SECONDS = 1800


@contextmanager
def _explain_engine_errors() -> Iterator[None]:
    try:
        yield
    except Unavailable as error:
        raise TfrigError(f"tfrig builds its image with Docker on this machine. {error}") from None
    except ENGINE_ERRORS as error:
        raise TfrigError(f"The Docker engine failed: {explanation(error)}.", advice="Check `docker info`.") from error


class ClusterImage:
    """The image that all of a cluster's pods run: tfrig's, or the user's ``own``. ``cluster`` names the cluster."""

    @_explain_engine_errors()
    def __init__(self, cluster: str, own: str | None, cuda: bool) -> None:
        self._registry, self._load = _upload_settings()
        if not own:
            refuse_public_base(self._registry, os.environ.get("TFRIG_BASE_IMAGE"))
        self._client = client = connect()
        is_held = own is not None and has_image(client, own)
        if own and is_held and self._registry:
            own = published_name(own, client.api.inspect_image(own).get("RepoDigests") or [])
        self._trainer = ensure_images(client, cuda=cuda and not own).trainer
        self.architecture = str(client.version()["Arch"])
        self._local: str | None = None if own else self._trainer  # the engine's image to upload, if any
        if own and is_held and self._load:
            # A tag of its own, which unlike the user's changes when the image is built again.
            self._local = f"tfrig-own:{client.api.inspect_image(own)['Id'].rpartition(':')[2][:12]}"
            client.api.tag(own, *self._local.split(":"))
        if self._local and self._registry:
            self.name = f"{self._registry}/{self._local}"
        else:
            self.name = self._local or own or ""
        self.pull_policy = "Never" if self._local and not self._registry else "IfNotPresent"
        if own and not is_held and _means_latest(own):
            self.pull_policy = "Always"  # Kubernetes's own default, so that all machines have the same build
        key = hashlib.sha256(repr([cluster, self.name, self._load]).encode()).hexdigest()[:12]
        self._uploaded_marker = cache_folder("shipped") / key
        self._has_uploaded = False

    def upload_once(self) -> None:
        """Upload the image, unless an earlier command has uploaded it to this cluster."""
        if not self._uploaded_marker.exists():
            self.upload_again()

    @_explain_engine_errors()
    def upload_again(self) -> bool:
        """Upload the image and return True. Return False if this object already has, or has no way to."""
        if self._has_uploaded or not (self._local and (self._registry or self._load)):
            return False
        if self._registry:
            self._client.api.tag(self._local, *self.name.rsplit(":", 1))
            _push(self._client, self.name)
        else:
            _run_loader([*self._load, self._local])
        self._has_uploaded = True
        self._uploaded_marker.touch()
        return True

    @_explain_engine_errors()
    def python_archive(self) -> Path:
        """Return tfrig's portable Python, for pods on a user's image."""
        return packed_archive(self._client, self._trainer)


def refuse_public_base(registry: str | None, base: str | None) -> None:
    """Raise if tfrig's image holds a user's base image and would go to Docker Hub, where a new repository is public."""
    if not registry or base in (None, "", OFFICIAL, BOOTSTRAPPED):
        return
    host = registry.partition("/")[0]
    is_host_name = "." in host or ":" in host or host == "localhost"
    if not is_host_name or host == "docker.io" or host.endswith(".docker.io"):
        raise InputError(
            f"tfrig's image is built on your {base}, and a push to Docker Hub could make that public. "
            f"Set {REGISTRY} to another registry, or unset TFRIG_BASE_IMAGE."
        )


def published_name(image: str, digests: Sequence[str]) -> str:
    """Return the name by which a cluster pulls the engine's build of a user's image, given its RepoDigests.

    Raises InputError if no registry has that build. tfrig never pushes it, since a push may create a public
    repository: https://docs.docker.com/docker-hub/settings/
    """
    if not digests:
        raise InputError(
            f"The image {image} is only on this machine, and tfrig does not push an image of yours, which a registry "
            f"might make public. Push it to a repository of your choice: `docker tag {image} HOST/NAME` and "
            "`docker push HOST/NAME`. Then pass --image HOST/NAME."
        )
    for digest in digests:
        if _repository(digest) == _repository(image):
            return digest
    return digests[0]


def _means_latest(image: str) -> bool:
    has_tag = ":" in image.rpartition("/")[2]
    return image.endswith(":latest") or not has_tag


def _repository(image: str) -> str:
    """Return an image's name without its tag or digest, and without the default registry, as the engine lists it."""
    name = re.sub(r"(:[^:/@]+)?(@.*)?$", "", image, count=1)
    return name.removeprefix("docker.io/").removeprefix("library/")


@_explain_engine_errors()
def check_image_upload() -> Found:
    """Say, for `tfrig doctor`, how the image would reach the cluster."""
    registry, load = _upload_settings()
    connect()
    if registry:
        return Found(f"Built here, and pushed to {registry}.")
    if load:
        return Found(f"Built here, and loaded by `{shlex.join(load)}`.")
    return Found(
        f"Neither {REGISTRY} nor {LOAD} is set, so only a cluster that shares this engine's images can run tfrig.",
        "Set one of them.",
    )


def _upload_settings() -> tuple[str, list[str]]:
    """Return the registry and the load command. At most one of them is set."""
    registry = os.environ.get(REGISTRY, "").strip().rstrip("/")
    try:
        load = shlex.split(os.environ.get(LOAD, ""))
    except ValueError as error:
        raise InputError(f"{LOAD} is not a valid command ({error}).", advice="Check its quotes.") from None
    if registry and load:
        raise InputError(f"Both {REGISTRY} and {LOAD} are set.", advice="Unset one of them.")
    if "://" in registry:
        raise InputError(f"{REGISTRY} is {registry}.", advice="Write it as HOST[:PORT][/PATH].")
    return registry, load


def _push(client: docker.DockerClient, name: str) -> None:
    bytes_by_layer: dict[str, int] = {}

    def push() -> None:
        for event in client.api.push(name, stream=True, decode=True):
            raise_if_error(event)
            detail = event.get("progressDetail") or {}
            if detail.get("current"):
                bytes_by_layer[event["id"]] = detail["current"]

    try:
        with progress(f"Pushing {name}", lambda: f"{sum(bytes_by_layer.values()) >> 20:,} MiB"):
            call_with_timeout(UPLOAD_TIMEOUT_SECONDS, push)
    except (TimeoutError, *ENGINE_ERRORS) as error:
        reason = " ".join(explanation(error).split()) or f"not done after {UPLOAD_TIMEOUT_SECONDS} s"
        raise TfrigError(f"Could not push {name} ({reason}). Check {REGISTRY}, and `docker login`.") from None


def _run_loader(command: list[str]) -> None:
    try:
        with progress(f"Loading {command[-1]} into the cluster"):
            done = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=UPLOAD_TIMEOUT_SECONDS
            )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise TfrigError(f"The command in {LOAD} did not work: {error}. Check that variable.") from None
    if done.returncode:
        say((done.stdout + done.stderr).strip()[-1000:])
        raise TfrigError(f"`{shlex.join(command)}` ended with status {done.returncode}. Check {LOAD}.")
