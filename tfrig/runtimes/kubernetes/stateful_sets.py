"""A project's ps and workers as two StatefulSets: bringing them up, resizing them, and removing them."""

import hashlib
import json
import logging
import secrets
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tfrig.common.cpuset import parse_cpus
from tfrig.common.errors import InputError, TfrigError
from tfrig.common.protocol import AgentStatus
from tfrig.common.result import Role
from tfrig.common.text import listed
from tfrig.environments.cluster_image import ClusterImage
from tfrig.environments.interpreter import PACKED
from tfrig.host.console import say
from tfrig.host.project import Project
from tfrig.plan.compose_file import ComposeFile, read_compose_file
from tfrig.plan.request import Mount, Shape
from tfrig.runtimes.kubernetes.kubectl import Kubectl, KubectlFailed, Object, detect_platform
from tfrig.runtimes.kubernetes.manifests import (
    DEFAULT_WORKER_CPUS,
    NODE_ROLES,
    STATE_ANNOTATION,
    TEMPLATE_ANNOTATION,
    Image,
    Manifests,
    State,
    folders_for,
    labels,
    node_selector,
    object_names,
)
from tfrig.runtimes.kubernetes.network_probe import has_consent, remove_probe, require_isolation
from tfrig.runtimes.kubernetes.pod_settings import Settings, merged, read_settings
from tfrig.runtimes.kubernetes.pod_status import Pod, list_pods
from tfrig.runtimes.kubernetes.pod_watch import END_SECONDS, await_gone, await_pods
from tfrig.runtimes.kubernetes.trainer_pod import clear_trainer, find_trainer

log = logging.getLogger(__name__)

ASK_SECONDS = 10
#: A guard against a mistyped count, on a cluster that others use too.
MAX_PODS = 1000


class ExistingObjects:
    """The objects that had a project's names at one moment, except for pods."""

    def __init__(self, project: str, objects: Sequence[Object]) -> None:
        self.by_name = {f"{each['kind'].lower()}/{each['metadata']['name']}": each for each in objects}
        #: The names of those that tfrig did not create.
        self.foreign = [name for name, each in self.by_name.items() if not _is_ours(project, each)]
        self.sets: dict[Role, Object] = {}
        for role in NODE_ROLES:
            if stateful_set := self.by_name.get(f"statefulset/{project}-{role}"):
                self.sets[role] = stateful_set
        self.replicas = {role: int(each["spec"]["replicas"]) for role, each in self.sets.items()}
        self.state = State()
        if "worker" in self.sets:
            try:
                self.state = State.model_validate_json(self.sets["worker"]["metadata"]["annotations"][STATE_ANNOTATION])
            except (KeyError, ValueError):
                log.debug("The workers' StatefulSet has no state that can be read", exc_info=True)


class StatefulSets:
    """One project's nodes in a cluster, with the Services, Secret and NetworkPolicy that go with them."""

    def __init__(self, kubectl: Kubectl, project: Project, file: Path) -> None:
        self.kubectl = kubectl
        self.project = project
        self.file = file

    def pods(self, with_missing: bool = False) -> list[Pod]:
        return list_pods(self.kubectl, self.project.name, with_missing)

    def trainer(self) -> Pod | None:
        """Return the pod of a run that is going on, or whose files are not yet fetched."""
        pod = find_trainer(self.kubectl, self.project)
        if pod is None or pod.has_ended or pod.is_deleted:
            return None
        return pod

    def existing(self) -> ExistingObjects:
        return ExistingObjects(self.project.name, self.kubectl.get(*object_names(self.project.name)))

    def up(
        self, shape: Shape, image: str | None = None, mounts: Sequence[Mount] = ()
    ) -> tuple[Manifests, dict[Role, int], ClusterImage]:
        """Make the cluster match ``shape`` and the Compose file, on ``image`` and with room for ``mounts``."""
        name = self.project.name
        with self.project.changing():
            file = read_compose_file(self.file)
            settings = read_settings(self.file)
            before = self._existing_or_refuse()
            counts = self._counts(shape, file, before)
            state = _next_state(shape, file, settings["worker"], before.state, counts["worker"])
            state.platform = before.state.platform or detect_platform(self.kubectl)
            must_probe = not (has_consent() or state.is_isolated)
            needed = folders_for(mounts, list(settings.values()))
            cluster_image = ClusterImage(self.kubectl.context, image, cuda=bool(state.gpus))
            state.image = Image(
                name=cluster_image.name,
                pull_policy=cluster_image.pull_policy,
                architecture=cluster_image.architecture,
                is_own=bool(image),
            )
            # Unneeded folders stay, to spare replacing the pods. A user's image may have files there.
            may_stay = not image and state.image == before.state.image and set(needed) <= set(before.state.folders)
            hidden = sorted(set(needed) - {mount.target for mount in mounts})
            if image and hidden:
                say(f"In the pods, {listed(hidden)} will hold only what is sent, and nothing that {image} has there.")
            state.folders = before.state.folders if may_stay else needed
            manifests = Manifests(name, state, settings)
            cluster_image.upload_once()
            if must_probe:
                require_isolation(self.kubectl, manifests, cluster_image)
                state.is_isolated = True
            if trainer := self.trainer():  # building and uploading can take minutes
                raise TfrigError(
                    f"Run {trainer.run_id} has taken the cluster meanwhile. Wait for it, or use another with -p."
                )
            if not (before.sets or self.project.is_scratch):
                say(f"Starting the cluster {name}. It stays up until `tfrig down` or `make down`.")
            self.project.note_remote(str(self.kubectl), is_up=True)
            try:
                wanted, is_new = self._apply(manifests, counts, before)
                pods = await_pods(self.kubectl, name, wanted, cluster_image)
            except BaseException:
                self._roll_back(before, counts)
                raise
            if is_new:
                self._say_if_not_pinned(pods, state)
            return manifests, counts, cluster_image

    def resize(self, shape: Shape) -> None:
        """Change the number of workers during a run, replacing no pod. The run sends its Python to new ones."""
        with self.project.changing():
            file = read_compose_file(self.file)
            before = self._existing_or_refuse()
            counts = self._counts(shape, file, before)
            state = before.state
            is_same = shape.gpus in (None, state.gpus) and shape.cpus in (None, state.cpus)
            if not is_same or counts["ps"] != before.replicas.get("ps"):
                raise InputError(
                    "A run is in progress, so only the worker count can change. Stop it with Ctrl-C, "
                    "then pass the new --ps, --cpuset-cpus or --gpus to `tfrig train --resume latest`."
                )
            self._scale("worker", counts["worker"], state.model_copy(update={"scales": file.scales}))
            try:
                names = self._pod_names("worker", counts["worker"])
                await_pods(self.kubectl, self.project.name, dict.fromkeys(names))
            except TfrigError:
                self._roll_back(before, counts)
                raise

    def down(self) -> bool:
        """Remove the project's objects and no others, and return whether there were any.

        Raises TfrigError and removes nothing if the trainer's pod has someone else's run, or cannot be fetched from.
        """
        with self.project.changing():
            had_trainer = clear_trainer(self.kubectl, self.project, stop_run=True)  # first, as it needs the ps to save
            before = self.existing()
            pods = self.pods()
            self._remove_all(before)
            remove_probe(self.kubectl, self.project.name)
        return bool(had_trainer or pods or before.by_name.keys() - before.foreign)

    def ask_agents(self, pods: Sequence[Pod], state: State) -> dict[str, AgentStatus]:
        """Return the status of each ready node's agent, by name. Each is asked from inside its pod."""
        image = state.image
        root = f"{PACKED}/tfrig" if image and image.is_own else "/opt/tfrig"
        python = image.python if image else ["python"]
        command = [*python, f"{root}/ps/tfrig_ps/healthcheck.py", str(ASK_SECONDS)]

        def ask(pod: Pod) -> AgentStatus | None:
            try:
                return AgentStatus.model_validate_json(self.kubectl.execute(pod.name, command, pod.role))
            except (KubectlFailed, ValueError):
                log.debug("The agent of %s did not give its status", pod.name, exc_info=True)
                return None

        ready = [pod for pod in pods if pod.is_ready and pod.role != "trainer"]
        with ThreadPoolExecutor(8) as pool:
            return {pod.name: status for pod, status in zip(ready, pool.map(ask, ready), strict=True) if status}

    def _existing_or_refuse(self) -> ExistingObjects:
        """Return the project's objects. Raises InputError if one of its names is taken by something else."""
        before = self.existing()
        if before.foreign:
            raise InputError(
                f"The project name {self.project.name} is taken in {self.kubectl}: {before.foreign[0]} is not "
                "tfrig's. Choose another name with -p or TFRIG_PROJECT."
            )
        return before

    def _counts(self, shape: Shape, file: ComposeFile, before: ExistingObjects) -> dict[Role, int]:
        """Return how many ps and workers to have. A flag wins, then an edit of the Compose file, then what is there."""
        counts = {}
        for role, flag in zip(NODE_ROLES, (shape.ps, shape.workers), strict=True):
            scale = file.scales[role]
            present = before.replicas.get(role)
            is_edited = before.state.scales.get(role, scale) != scale
            if flag is not None:
                counts[role] = flag
            elif present is None:
                counts[role] = scale
            elif is_edited:
                say(f"The scale of {role} in {file.path.name} is now {scale}: going from {present} to {scale}.")
                counts[role] = scale
            else:
                counts[role] = present
        counts["worker"] = counts["worker"] or file.scales["worker"]
        if sum(counts.values()) > MAX_PODS:
            raise InputError(f"That would be {sum(counts.values()):,} pods. Use at most {MAX_PODS:,}.")
        return counts

    def _pod_names(self, role: Role, count: int) -> list[str]:
        return [f"{self.project.name}-{role}-{number}" for number in range(1, count + 1)]

    def _apply(
        self, manifests: Manifests, counts: dict[Role, int], before: ExistingObjects
    ) -> tuple[dict[str, str], bool]:
        """Apply the manifests if they differ. Return each pod's template hash by name, and whether they differed."""
        sets = {role: manifests.stateful_set(role, counts[role]) for role in NODE_ROLES}
        # The policy comes first, so that no pod is ever without it.
        everything = [manifests.network_policy(), *map(manifests.service, NODE_ROLES), *sets.values()]
        wanted = {
            name: _template_hash(sets[role]) for role in NODE_ROLES for name in self._pod_names(role, counts[role])
        }
        state = manifests.state
        state.fingerprint = hashlib.sha256(json.dumps(everything, sort_keys=True).encode()).hexdigest()[:12]
        is_whole = len(before.by_name) == len(object_names(manifests.project))
        if is_whole and state == before.state and counts == before.replicas:
            return wanted, False
        for role, settings in manifests.settings.items():
            if settings.ignored:
                say(f"Kubernetes ignores {listed(settings.ignored, 8)} of {role}. See x-kubernetes.")
        if f"secret/{manifests.project}-agents" not in before.by_name:
            self.kubectl.create(manifests.secret(secrets.token_hex(32)))
            if before.sets:  # pods that have outlived their secret hold its old value
                self.kubectl.delete("pods", node_selector(manifests.project))
        everything[-1] = merged(sets["worker"], _state_patch(state))
        self.kubectl.apply(everything)
        replaced = [role for role, old in before.sets.items() if _template_hash(old) != _template_hash(sets[role])]
        if replaced:
            say(f"Replacing the {listed(replaced)} pods: their image, folders or settings changed.")
        return wanted, True

    def _scale(self, role: Role, count: int, state: State | None = None) -> None:
        fields = _state_patch(state) if state else {}
        patch = json.dumps(fields | {"spec": {"replicas": count}})
        self.kubectl.run("patch", f"statefulset/{self.project.name}-{role}", "--type=merge", f"--patch={patch}")

    def _roll_back(self, before: ExistingObjects, counts: dict[Role, int]) -> None:
        """Remove all that a failed first start made, or take back the flags and the pods of a failed change."""
        try:
            if not before.sets:
                self._remove_all(self.existing())
                return
            state = self.existing().state
            if state.gpus != before.state.gpus or state.cpus != before.state.cpus:  # the next command would keep them
                restored = {"gpus": before.state.gpus, "cpus": before.state.cpus, "fingerprint": ""}
                self._scale("worker", counts["worker"], state.model_copy(update=restored))
            for role, count_before in before.replicas.items():
                if counts[role] > count_before:
                    self._scale(role, count_before)
                    say(f"{role} is scaled back to {count_before}.")
        except TfrigError:  # the first error is the one to tell
            log.debug("The failed change could not be rolled back", exc_info=True)

    def _remove_all(self, existing: ExistingObjects) -> None:
        ours = [name for name in existing.by_name if name not in existing.foreign]
        policies = [name for name in ours if name.startswith("networkpolicy/")]
        if others := [name for name in ours if name not in policies]:
            self.kubectl.delete(*others)
        if uids := {pod.uid for pod in self.pods() if pod.role in NODE_ROLES}:
            self.kubectl.delete("pods", node_selector(self.project.name))
            await_gone(self.kubectl, self.project.name, uids, END_SECONDS)
        self.project.note_remote(str(self.kubectl), is_up=False)
        if policies:  # last, so that no pod is ever without it
            self.kubectl.delete(*policies)

    def _say_if_not_pinned(self, pods: Sequence[Pod], state: State) -> None:
        agents = self.ask_agents([pod for pod in pods if pod.role == "worker"], state)
        quota = state.worker_cpus or DEFAULT_WORKER_CPUS
        unpinned = [name for name, agent in agents.items() if len(agent.cpus or ()) > quota]
        if unpinned:
            unit = "CPU" if quota == 1 else "CPUs"
            say(
                f"Not pinned: {listed(unpinned)} may use {quota:g} {unit} by a quota, on shared "
                "cores. Exclusive cores need an integer cpus, mem_limit, and the kubelet's static CPU policy."
            )


def _next_state(shape: Shape, file: ComposeFile, worker: Settings, before: State, workers: int) -> State:
    """Return the state that the flags and the Compose file ask for, and say where Kubernetes cannot follow them."""
    is_cpuset_edited = file.cpuset != before.cpuset
    cpus = shape.cpus or (file.cpuset if is_cpuset_edited else before.cpus)
    state = State(scales=file.scales, cpuset=file.cpuset, cpus=cpus, gpus=shape.gpus or before.gpus)
    state.is_isolated = before.is_isolated
    share = len(parse_cpus(cpus)) // max(workers, shape.cpus_as_among[0]) if cpus else 0
    state.worker_cpus = worker.cpus or share or None
    if cpus and (cpus, state.worker_cpus) != (before.cpus, before.worker_cpus):
        quota = state.worker_cpus or DEFAULT_WORKER_CPUS
        say(f"Kubernetes chooses the CPUs, so they may not be {cpus}. Each worker may use {quota:g}.")
    if state.gpus not in (None, "all", before.gpus):
        say(f"Kubernetes chooses the GPUs, so they may not be {state.gpus}. Each worker asks for one.")
    return state


def _state_patch(state: State) -> Object:
    return {"metadata": {"annotations": {STATE_ANNOTATION: state.model_dump_json()}}}


def _template_hash(stateful_set: Object) -> str:
    return str(stateful_set["spec"]["template"]["metadata"].get("annotations", {}).get(TEMPLATE_ANNOTATION))


def _is_ours(project: str, found: Object) -> bool:
    return bool(labels(project).items() <= found["metadata"].get("labels", {}).items())
