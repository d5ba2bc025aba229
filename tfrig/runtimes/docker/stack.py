"""Bringing a project's Compose cluster up, to a new shape, and down.

``decide`` works out the desired state without touching Docker. ``Stack.up`` then checks it and applies it.
"""

import hashlib
import json
import logging
import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import docker
from docker.utils import version_lt
from pydantic import BaseModel

from tfrig.common.cpuset import format_cpus
from tfrig.common.errors import InputError, TfrigError
from tfrig.common.run_folder import write_json
from tfrig.common.topology import Cpu
from tfrig.environments.docker_api import remove_container
from tfrig.environments.image_build import Images, ensure_images
from tfrig.host.console import say, say_if_slow
from tfrig.host.machine_checks import require
from tfrig.host.project import Project
from tfrig.plan.compose_file import PACKAGED, ComposeFile, read_compose_file
from tfrig.plan.hardware import CpuPlan, gpus_for, plan_cpus
from tfrig.plan.request import Shape, replica_count
from tfrig.runtimes.docker.checks import ONLY_AT_FIRST, engine_checks
from tfrig.runtimes.docker.compose import Compose, is_compose_1
from tfrig.runtimes.docker.containers import (
    Container,
    await_nodes,
    list_containers,
    list_nodes,
    nodes_that_lost_gpus,
    pin_and_start,
    project_filter,
)
from tfrig.runtimes.docker.link import remove_link_containers
from tfrig.runtimes.docker.machine import Machine
from tfrig.runtimes.docker.networks import (
    check_host_is_outside,
    close_online_network,
    has_host_reachable_network,
    write_network_override,
)
from tfrig.runtimes.docker.overrides import GPU_IDS, ComposeOverride, write_gpu_overrides
from tfrig.runtimes.docker.run_setup import RunSetup
from tfrig.runtimes.polling import attempts
from tfrig.runtimes.tunnel import read_status, send_order

log = logging.getLogger(__name__)

HASH_LABEL = "com.docker.compose.config-hash"
ROLES = ("ps", "worker")
SERVICES = (*ROLES, "trainer")
#: How long `down` lets a trainer save its run.
TRAINER_STOP_SECONDS = 30


class State(BaseModel):
    """The settings of the last ``up``, saved so that the next can tell an edit of the file from scaling by hand."""

    scales: dict[str, int] = {}  # as the Compose file had them
    container_numbers: dict[str, list[int]] = {}  # by role, as Compose numbers a service's containers
    cpuset: str | None = None  # as the Compose file had it
    settings_sha256: str = ""  # of the Compose file that the containers were made from
    cpus: str | None = None
    gpus: str | None = None
    nodes_override: ComposeOverride = ComposeOverride()
    trainer_override: ComposeOverride = ComposeOverride()
    trainer_cpus: str = ""
    files: tuple[Path, ...] = ()
    variables: dict[str, str] = {}
    fingerprint: str = ""


@dataclass(frozen=True)
class Desired:
    """What ``up`` is to bring about, and where it starts from."""

    before: State
    #: Applying it fills in what depends on the engine, such as the images and the CPU sets.
    state: State
    #: How many containers each role gets.
    counts: dict[str, int]
    was_down: bool
    during_run: bool
    #: Explanations of counts that the user did not ask for with a flag.
    messages: list[str]


def decide(shape: Shape, file: ComposeFile, before: State, nodes: Sequence[Container], during_run: bool) -> Desired:
    """Return the desired state, given the flags, the Compose file, the last state and the nodes that exist."""
    during_run = during_run and bool(before.variables)
    counts, messages = _replica_counts(shape, file, before, nodes, during_run)
    was_cpuset_edited = file.cpuset != before.cpuset
    state = State(
        scales=file.scales,
        cpuset=file.cpuset,
        settings_sha256=file.settings_sha256,
        cpus=shape.cpus or (file.cpuset if was_cpuset_edited else before.cpus),
        gpus=shape.gpus or before.gpus,
    )
    if during_run:  # keep everything whose change would recreate a container
        state.settings_sha256 = before.settings_sha256
        state.nodes_override = before.nodes_override
        state.trainer_override = before.trainer_override
        state.files = before.files
        state.variables = dict(before.variables)
    return Desired(before, state, counts, was_down=not nodes, during_run=during_run, messages=messages)


def _replica_counts(
    shape: Shape, file: ComposeFile, before: State, nodes: Sequence[Container], during_run: bool
) -> tuple[dict[str, int], list[str]]:
    """Return the number of containers for each role, and what to tell the user about it."""
    counts = {}
    messages = []
    for role, flag, requested in (("ps", "--ps", shape.ps), ("worker", "--workers", shape.workers)):
        present = [node.number for node in nodes if node.role == role]
        started = before.container_numbers.get(role, present)
        scale = file.scales[role]
        scale_before = before.scales.get(role, scale) if nodes else None
        # A run's ps tasks cannot be scaled, so one that is missing then was lost, whatever its number.
        counted = started if during_run and role == "ps" else present
        count = replica_count(requested, scale, scale_before, counted, started)
        if requested is None and scale_before not in (None, scale):
            messages.append(
                f"The scale of {role} in {file.path.name} is now {scale}: going from {len(present)} to {scale}."
            )
        elif requested is None and count < len(started):
            messages.append(
                f"{role} was scaled down to {count} by hand, so tfrig keeps that. Undo it with {flag} {len(started)}."
            )
        counts[role] = count
    counts["worker"] = counts["worker"] or file.scales["worker"]
    return counts, messages


def _refuse_changes_during_run(desired: Desired) -> None:
    before = desired.before
    if desired.state.gpus != before.gpus or desired.counts["ps"] != len(before.container_numbers["ps"]):
        raise InputError(
            "A run is in progress, so only the worker count and the CPUs can change. "
            "Stop it with Ctrl-C, then pass the new --ps or --gpus to `tfrig train --resume latest`."
        )


def _assign_cpus(desired: Desired, pool: list[Cpu], as_among: tuple[int, int], is_single: bool) -> CpuPlan:
    """Divide the pool among the containers, and record that in the state. Under --on single the trainer gets it all."""
    pool_ids = [cpu.id for cpu in pool]
    plan = plan_cpus(pool, desired.counts["worker"], desired.counts["ps"], as_among)
    if is_single:
        plan = replace(plan, trainer=pool_ids)
    state = desired.state
    state.trainer_cpus = format_cpus(plan.trainer)
    # Each container is pinned within this set later. A change of the set itself would recreate it.
    state.variables["TFRIG_CPUS"] = state.variables["TFRIG_TRAINER_CPUS"] = format_cpus(pool_ids)
    return plan


class Stack:
    """The containers and networks of one Compose project."""

    def __init__(self, client: docker.DockerClient, project: Project, file: Path) -> None:
        self.client = client
        self.machine = Machine(client)
        self.project = project
        self.file = file
        self._state_file = project.state / "cluster.json"
        #: Exists from a run's start to its end. If it outlasts the command, that was killed, and its run may be saving.
        self.run_marker = project.state / "run-started"

    def containers(self) -> list[Container]:
        return list_containers(self.client, self.project.name)

    def nodes(self) -> list[Container]:
        return list_nodes(self.client, self.project.name)

    def state(self) -> State:
        try:
            return State.model_validate_json(self._state_file.read_bytes())
        except (OSError, ValueError):
            log.debug("The cluster has no readable state", exc_info=True)
            return State()

    def trainer(self) -> Container | None:
        trainers = [container for container in self.containers() if container.role == "trainer"]
        return trainers[0] if trainers else None

    def up(self, shape: Shape, *, during_run: bool, setup: RunSetup | None = None) -> None:
        """Make the cluster match ``shape``, the Compose file and the ``setup`` of a run.

        During a run, nothing is built or recreated. The nodes answer when this returns, but Docker may not know it yet.
        """
        with self.project.changing():
            file = read_compose_file(self.file)
            nodes = self.nodes()
            desired = decide(shape, file, self.state() if nodes else State(), nodes, during_run)
            state = desired.state
            for message in desired.messages:
                say(message)
            self._run_checks(desired, file)
            pool = self.machine.cpu_pool(state.cpus)

            if desired.during_run:
                _refuse_changes_during_run(desired)
            else:
                images = ensure_images(self.client, cuda=bool(state.gpus))
                close_online_network(self.client, self.project.name)
                if has_host_reachable_network(self.client, self.project.name):
                    say("The cluster's network is open to every user of this machine. Recreating it and the nodes.")
                    self._remove_all()
                    nodes = []
                self._write_overrides(desired, file, images, setup)
            plan = _assign_cpus(
                desired, pool, shape.cpus_as_among, is_single=setup is not None and setup.request.single
            )

            compose = Compose(self.project.name, state.files, state.variables)
            if nodes and state.settings_sha256 != desired.before.settings_sha256:
                with say_if_slow("Trying the new settings of the Compose file."):
                    _try_settings(compose)
            if not file.is_in_site_packages:
                _share_with_plain_compose(compose, warn=desired.was_down)
            if desired.was_down and not self.project.is_scratch:
                say(f"Starting the cluster {self.project.name}. It stays up until `tfrig down` or `make down`.")
            try:
                pinned, without_gpus = self._start(compose, desired, plan)
                if pinned and setup and not setup.request.runs_script:
                    self._begin_preload()
                await_nodes(self.client, self.project.name, pinned, skipped=without_gpus)
            except BaseException:
                if not nodes:
                    self._remove_all()  # a first start that fails leaves nothing behind
                raise

    def down(self) -> bool:
        """Remove the containers and the network, and return whether there was a container."""
        with self.project.changing():
            containers = self.containers()
            for container in containers:
                if container.role == "trainer":
                    self._stop_trainer(container)
            self._remove_all()
        return bool(containers)

    def _stop_trainer(self, trainer: Container) -> None:
        """Stop the trainer's container, and give it time to save a run."""
        try:
            with say_if_slow("Waiting for the trainer to save any run and stop."):
                self.client.api.stop(trainer.id, timeout=TRAINER_STOP_SECONDS)
        except docker.errors.APIError:  # the command of a killed run removes it
            log.debug("%s could not be stopped", trainer.name, exc_info=True)

    def _run_checks(self, desired: Desired, file: ComposeFile) -> None:
        """Run the checks whose answer can have changed since the cluster came up."""
        state = desired.state
        counts = desired.counts
        checks = engine_checks(
            self.machine, file.path, counts["worker"], counts["ps"], state.cpus, state.gpus, pull=True
        )
        if desired.during_run:
            checks = {"memory": checks["memory"]}
        elif not desired.was_down:
            checks = {name: check for name, check in checks.items() if name not in ONLY_AT_FIRST}
        require(checks, warn=desired.was_down or state.gpus != desired.before.gpus)

    def _write_overrides(self, desired: Desired, file: ComposeFile, images: Images, setup: RunSetup | None) -> None:
        """Write the override files, and record them and their variables in the desired state."""
        state = desired.state
        state.nodes_override = desired.before.nodes_override.reusable_mounts()
        state.trainer_override = desired.before.trainer_override.reusable_mounts()
        if setup:
            state.nodes_override, state.trainer_override = setup.overrides(
                state.nodes_override, state.trainer_override, images, bool(state.gpus)
            )

        folder = self.project.state
        files = [file.path, *write_network_override(folder, file.path)]
        user = self.machine.container_user(os.getuid(), os.getgid())
        variables = {"TFRIG_OWNER": str(os.getuid()), "TFRIG_USER": user}
        gpu_ids = ""
        if state.gpus:
            gpu_ids = ",".join(gpu.uuid for gpu in gpus_for(state.gpus))
            variables[GPU_IDS] = gpu_ids
            users_template = file.path.with_name("compose.gpu.yaml")
            template = users_template if users_template.exists() else PACKAGED.with_name(users_template.name)
            files += write_gpu_overrides(folder, self.machine, template, gpu_ids)
        if state.nodes_override.mounts:
            files.append(state.nodes_override.write_override(folder, self.machine, file.path))
        name = trainer_name(self.project)
        files.append(state.trainer_override.write_trainer_override(folder, self.machine, file.path, name, gpu_ids))
        state.files = tuple(files)
        state.variables = variables | {"TFRIG_NODE_IMAGE": images.node, "TFRIG_TRAINER_IMAGE": images.trainer}

    def _start(self, compose: Compose, desired: Desired, plan: CpuPlan) -> tuple[dict[str, list[int]], list[Container]]:
        """Create and start the containers. Outside a run, workers that have lost their GPUs are recreated once.

        Return the CPU sets of the containers that were started or re-pinned, and the workers left without a GPU.
        """
        pinned, lost = self._start_once(compose, desired, plan)
        remedy = "This run keeps the GPU, and the next recreates the node" if desired.during_run else "It is recreated"
        for node in lost:
            say(
                f"{node.name} has lost access to its GPU, as a container can at a `systemctl daemon-reload` or a "
                f"change of its CPUs. {remedy}. `nvidia-ctk system create-dev-char-symlinks` prevents this."
            )
        if desired.during_run or not lost:
            return pinned, lost
        for node in lost:
            self.remove(node)
        pinned_anew, lost = self._start_once(compose, desired, plan)
        if lost:
            raise TfrigError(f"{lost[0].name} has lost its GPU too. Check the driver with nvidia-smi.")
        return pinned | pinned_anew, []

    def _start_once(
        self, compose: Compose, desired: Desired, plan: CpuPlan
    ) -> tuple[dict[str, list[int]], list[Container]]:
        """Create what is missing or outdated, save the state, and pin and start the containers."""
        state = desired.state
        containers = self.containers()
        if _fingerprint(compose, desired.counts, containers) != desired.before.fingerprint:
            containers = self._create(compose, desired.counts, containers, desired.during_run)
        if not desired.during_run:
            check_host_is_outside(self.client, self.project.name)
        state.container_numbers = {role: [node.number for node in containers if node.role == role] for role in ROLES}
        state.fingerprint = "" if desired.during_run else _fingerprint(compose, desired.counts, containers)
        write_json(self._state_file, state)
        with say_if_slow("Waiting for the containers to start."):
            pinned = pin_and_start(self.client, self.project.name, plan)
        return pinned, nodes_that_lost_gpus(self.client, self.project.name, has_gpus=bool(state.gpus))

    def _begin_preload(self) -> None:
        """Have the trainer service import TensorFlow while the nodes start."""
        if trainer := self.trainer():
            threading.Thread(target=send_order, args=(trainer.endpoint, "/preload"), daemon=True).start()

    def await_killed_run(self) -> None:
        """Wait until the run of a killed command, if there was one, has saved and ended."""
        if self.run_marker.exists():
            self._await_idle_trainer(is_command_gone=True)

    def _await_idle_trainer(self, is_command_gone: bool = False) -> None:
        """Wait for a run whose command was killed to save and end. Raise if another command's run is going on."""
        trainer = self.trainer()
        if not trainer or trainer.state != "running":
            return
        with say_if_slow("Waiting for the previous run, whose command was killed, to save and stop."):
            for _ in attempts(TRAINER_STOP_SECONDS):
                status = read_status(trainer.endpoint)
                if not status or not status.is_running:
                    return
                run_id = status.run_id
                if not (status.is_abandoned or is_command_gone):  # the service notices that a moment later
                    break
        raise TfrigError(f"The cluster is in use by run {run_id}. Wait for it, or end it with `tfrig down`.")

    def _create(
        self, compose: Compose, counts: dict[str, int], old: Sequence[Container], during_run: bool
    ) -> list[Container]:
        """Have Compose create the containers, and return them. They stay stopped, so that each can be pinned first."""
        if old and not during_run:
            self._await_idle_trainer()
        flags = ["--no-start", "--no-build"]
        if during_run:
            flags.append("--no-recreate")
        for role in ROLES:
            flags += ["--scale", f"{role}={counts[role]}"]
        with say_if_slow("Waiting for Compose to create the containers."):
            if old and not during_run:
                self._remove_what_compose_1_cannot_recreate(compose, old)
            compose.run("up", *flags, *SERVICES)
        nodes = self.containers()
        old_ids = {node.name: node.id for node in old if node.role != "trainer"}
        if recreated := [node.name for node in nodes if old_ids.get(node.name, node.id) != node.id]:
            say(f"Recreated {', '.join(recreated)}: their image, mounts or settings changed.")
        return nodes

    def _remove_what_compose_1_cannot_recreate(self, compose: Compose, nodes: Sequence[Container]) -> None:
        """Remove outdated containers. To recreate one, Compose 1 reads a field that Engine 26 leaves out.

        See https://github.com/docker/compose/issues/11742.
        """
        if version_lt(self.client.api.api_version, "1.44") or not is_compose_1():
            return
        current = compose.run("config", "--hash", ",".join(SERVICES)).split()
        for node in nodes:
            if self.client.api.inspect_container(node.id)["Config"]["Labels"].get(HASH_LABEL) not in current:
                self.remove(node)

    def remove(self, container: Container) -> None:
        remove_container(self.client, container.id)

    def _remove_all(self) -> None:
        """Remove the containers, networks and state by label, which works even if the Compose file is broken."""
        with say_if_slow("Waiting for the containers to be removed."), ThreadPoolExecutor(4) as pool:
            list(pool.map(self.remove, self.containers()))
        remove_link_containers(self.client, self.project.name)
        close_online_network(self.client, self.project.name)
        for network in self.client.api.networks(filters=project_filter(self.project.name)):
            if network["Internal"]:  # any other is not ours
                self.client.api.remove_network(network["Id"])
        self._state_file.unlink(missing_ok=True)


def trainer_name(project: Project) -> str:
    return f"{project.name}-trainer"


def _share_with_plain_compose(compose: Compose, warn: bool) -> None:
    """Write the .env file with which the user's own `docker compose` commands see this cluster."""
    try:
        is_written = compose.write_env_file()
    except OSError:  # a read-only checkout only loses plain Compose
        log.debug("The .env file could not be written", exc_info=True)
        return
    if warn and not is_written:
        path = compose.files[0].with_name(".env")
        say(f"{path} was not written by tfrig and is left alone, so plain Compose will not see this cluster.")


def _try_settings(compose: Compose) -> None:
    """Try edited settings on containers that end at once.

    Compose would stop a running node before it finds that it cannot replace it.
    """
    for role in SERVICES:
        try:
            compose.run("run", "--rm", "-T", "--no-deps", "--entrypoint", "true", role)
        except TfrigError as error:
            raise InputError(f"The new settings of {role} do not work, so the cluster is unchanged. {error}") from None


def _fingerprint(compose: Compose, counts: dict[str, int], nodes: Sequence[Container]) -> str:
    """Return a hash of all that `compose up` depends on. While it is unchanged, skipping Compose saves a second."""
    inputs = [
        [path.read_bytes().hex() for path in compose.files],
        compose.variables,
        counts,
        [node.id for node in nodes],
    ]
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()
