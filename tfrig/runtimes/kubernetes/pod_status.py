"""A project's pods, and the problems that keep one from working, as Kubernetes reports them."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Literal, NamedTuple

from tfrig.common.result import Role
from tfrig.runtimes.kubernetes.kubectl import QUOTA_ADVICE, Kubectl, Object
from tfrig.runtimes.kubernetes.manifests import (
    OWNER_ANNOTATION,
    RECEIVER,
    ROLE_LABEL,
    RUN_LABEL,
    TEMPLATE_ANNOTATION,
    selector,
)
from tfrig.runtimes.kubernetes.pod_settings import ROLES

_IMAGE_REASONS = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_STARTING_REASONS = ("ContainerCreating", "PodInitializing")
_NO_ROOM = "Use fewer with --workers, or change cpus, mem_limit or x-kubernetes in the Compose file."
#: A pod that is still there this long after it was to end has a machine that does not answer. Clocks may differ too.
_OVERDUE = timedelta(seconds=60)
_NO_IMAGE = (
    "Check the image's name, and that an image of your own is pushed. Set TFRIG_REGISTRY to a registry that the "
    "cluster pulls from, or TFRIG_LOAD_IMAGE to a command such as `kind load docker-image`."
)


ProblemKind = Literal["room", "image", "out-of-memory", "other"]


class PodProblem(NamedTuple):
    """Why a pod does not work, and what the user can do about it."""

    kind: ProblemKind
    node: str
    text: str
    advice: str

    @property
    def condition(self) -> str:
        """The text without the pod's name, for the table of `tfrig status`."""
        return self.text.removeprefix(f"{self.node} ").removeprefix("is ")

    def __str__(self) -> str:
        return f"{self.text.rstrip('. ')}. {self.advice}"


@dataclass(frozen=True)
class Pod:
    """A pod as it was when it was listed. One that its StatefulSet has yet to create has empty ``details``."""

    name: str
    role: Role
    number: int
    details: Object

    @property
    def exists(self) -> bool:
        return "uid" in self.details["metadata"]

    @property
    def uid(self) -> str:
        return str(self.details["metadata"].get("uid"))

    @property
    def run_id(self) -> str:
        return str(self.details["metadata"]["labels"].get(RUN_LABEL))

    @property
    def owner(self) -> str:
        """The user@machine that started a trainer's run."""
        return str(self.details["metadata"].get("annotations", {}).get(OWNER_ANNOTATION, "another user or machine"))

    @property
    def python(self) -> list[str]:
        """The command that starts tfrig's Python in this pod."""
        command = self._container_spec["command"]
        return list(command[: command.index("-m")])

    @property
    def address(self) -> str:
        return str(self.details["status"]["podIP"])

    @property
    def template(self) -> str:
        """The hash of the template that the pod was made from."""
        return str(self.details["metadata"].get("annotations", {}).get(TEMPLATE_ANNOTATION))

    @property
    def is_deleted(self) -> bool:
        return "deletionTimestamp" in self.details["metadata"]

    @property
    def is_terminating(self) -> bool:
        """Whether the pod is deleted and about to end. Until then it holds its resources and its share of the quota."""
        due = self.details["metadata"].get("deletionTimestamp")
        return bool(due) and datetime.now(UTC) < datetime.fromisoformat(due) + _OVERDUE

    @property
    def has_ended(self) -> bool:
        has_exited = self.role == "trainer" and "terminated" in self._container_status.get("state", {})
        return has_exited or self.details["status"].get("phase") in ("Succeeded", "Failed")

    @property
    def is_running(self) -> bool:
        return "running" in self._container_status.get("state", {})

    @property
    def is_ready(self) -> bool:
        return bool(self._container_status.get("ready")) and not (self.is_deleted or self._is_machine_down)

    @property
    def restarts(self) -> int:
        return int(self._container_status.get("restartCount", 0))

    @property
    def awaits_python(self) -> bool:
        """Whether the pod is on a user's image, and waits to be sent tfrig's Python."""
        receiver = _named(self.details["status"].get("initContainerStatuses", []), RECEIVER)
        return not self.is_deleted and "running" in receiver.get("state", {})

    @property
    def health(self) -> str:
        if self.is_terminating:
            return "terminating"
        if self.is_ready:
            return "healthy"
        if problem := self.problem():
            return problem.condition
        return "starting" if self.exists else "not created"

    def problem(self) -> PodProblem | None:
        """Return what keeps the pod from working now, if anything does."""
        status = self.details["status"]
        if self.is_ready or (self.is_terminating and not self.has_ended):
            return None
        if (self.is_deleted or self._is_machine_down) and not self.has_ended:
            machine = self.details["spec"].get("nodeName")
            advice = f"If `kubectl get node {machine}` shows it down, run `kubectl delete pod {self.name} --force`."
            return self._problem("other", f"is on a machine that does not answer ({machine})", {}, advice)
        if status.get("reason"):  # the kubelet has evicted or refused it
            return self._problem("other", f"was ended by Kubernetes ({status['reason']})", status, _NO_ROOM)
        for condition in status.get("conditions", []):
            if condition["type"] == "PodScheduled" and condition["status"] == "False":
                advice = self._scheduling_advice(condition)
                return self._problem("room", f"is Pending ({condition.get('reason')})", condition, advice)
        for container in [*status.get("initContainerStatuses", []), self._container_status]:
            waiting = container.get("state", {}).get("waiting", {})
            reason = waiting.get("reason")
            if reason in _IMAGE_REASONS:
                return self._problem("image", f"cannot get its image ({reason})", waiting, _NO_IMAGE)
            if crash := self._crash(container):
                return crash
            if reason and reason not in _STARTING_REASONS:
                return self._problem("other", f"cannot start ({reason})", waiting, self._describe_advice)
        return None

    def last_crash(self) -> PodProblem | None:
        return self._crash(self._container_status)

    @property
    def _container_status(self) -> Object:
        return _named(self.details["status"].get("containerStatuses", []), self.role)

    @property
    def _container_spec(self) -> Object:
        return _named(self.details["spec"]["containers"], self.role)

    @property
    def _is_machine_down(self) -> bool:
        """Whether the pod is not Ready though its container is. A machine that is down leaves that status stale."""
        conditions = {
            condition["type"]: condition["status"] for condition in self.details["status"].get("conditions", [])
        }
        return bool(self._container_status.get("ready")) and conditions.get("Ready") == "False"

    def _scheduling_advice(self, condition: Object) -> str:
        if "selector" not in condition.get("message", ""):
            return _NO_ROOM
        wanted = ", ".join(f"{name}={value}" for name, value in self.details["spec"].get("nodeSelector", {}).items())
        return f"It asks for a machine with {wanted}; the architecture is that of your Docker engine. {_NO_ROOM}"

    @property
    def _describe_advice(self) -> str:
        return f"See `kubectl describe pod {self.name}`."

    def _crash(self, container: Object) -> PodProblem | None:
        """Return the container's latest exit, if that was a failure."""
        end = container.get("state", {}).get("terminated") or container.get("lastState", {}).get("terminated")
        if not end:
            return None
        if end.get("reason") == "OOMKilled":
            return self._out_of_memory()
        if end["exitCode"]:
            return self._problem("other", f"ended with status {end['exitCode']}", end, self._describe_advice)
        return None

    def _out_of_memory(self) -> PodProblem:
        text = "was killed (OOMKilled): it ran out of memory"
        limit = self._container_spec.get("resources", {}).get("limits", {}).get("memory")
        if limit:
            readable = f"{int(limit) >> 20}Mi" if limit.isdigit() else limit
            text += f", at its limit of {readable}"
        return self._problem("out-of-memory", text, {}, f"Raise mem_limit for {self.role} in the Compose file.")

    def _problem(self, kind: ProblemKind, text: str, source: Object, advice: str) -> PodProblem:
        """Return a problem whose text ends with the message of ``source``, a part of the pod's status."""
        message = str(source.get("message") or "")
        message = message.partition(" preemption:")[0]  # after the scheduler's reasons, the rest is no help
        message = " ".join(message.split())[-600:].removesuffix(" no new claims to deallocate,")
        if message:
            text += f": {message}"
        return PodProblem(kind, self.name, f"{self.name} {text}", advice)


def _named(containers: Sequence[Object], name: str) -> Object:
    """Return the container of that name, or an empty dict."""
    for container in containers:
        if container["name"] == name:
            return container
    return {}


def list_pods(kubectl: Kubectl, project: str, with_missing: bool = False) -> list[Pod]:
    """Return a project's pods. ``with_missing`` adds those that its StatefulSets have yet to create."""
    return as_pods(kubectl.get("pods,statefulsets" if with_missing else "pods", selector(project)))


def as_pods(objects: Sequence[Object]) -> list[Pod]:
    """Return the pods, by role and number. A StatefulSet among the objects adds those that it has yet to create."""
    existing = {}
    expected = {}
    for details in objects:
        name = details["metadata"]["name"]
        role = details["metadata"].get("labels", {}).get(ROLE_LABEL)
        if role not in ROLES:
            continue
        if details["kind"] == "Pod":
            suffix = name.rpartition("-")[2]
            existing[name] = Pod(name, role, int(suffix) if suffix.isdigit() else 0, details)
        else:
            for number in range(1, details["spec"]["replicas"] + 1):
                expected[f"{name}-{number}"] = Pod(f"{name}-{number}", role, number, {"metadata": {}, "status": {}})
    pods = expected | existing
    return sorted(pods.values(), key=lambda pod: (ROLES.index(pod.role), pod.number))


def events_of(kubectl: Kubectl, owner: Object) -> list[Object]:
    """Return an object's events, oldest first."""
    events = kubectl.get("events", f"--field-selector=involvedObject.uid={owner['metadata']['uid']}")
    return sorted(events, key=lambda event: event.get("lastTimestamp") or event.get("eventTime") or "")


def creation_problems(kubectl: Kubectl, missing: Sequence[str]) -> dict[str, PodProblem]:
    """Return, by name, why StatefulSets could not create these pods. Those with no known reason are left out."""
    set_names = set()
    for name in missing:
        set_name, _, suffix = name.rpartition("-")
        if suffix.isdigit():
            set_names.add(set_name)
    if not set_names:
        return {}
    events: list[Object] = []
    for stateful_set in kubectl.get("statefulsets", *sorted(set_names)):
        events += events_of(kubectl, stateful_set)
    problems = {}
    for name in missing:
        if problem := _creation_problem(name, events):
            problems[name] = problem
    return problems


def _creation_problem(name: str, events: Sequence[Object]) -> PodProblem | None:
    """Return why a StatefulSet could not create the pod of that name, given that set's events."""
    own = [event for event in events if f"Pod {name} " in event.get("message", "")]
    if not own or own[-1].get("reason") != "FailedCreate":
        return None
    reason = own[-1]["message"].partition("failed error: ")[2] or own[-1]["message"]
    advice = QUOTA_ADVICE if "quota" in reason else "Change that field under x-kubernetes in the Compose file."
    return PodProblem("other", name, f"{name} cannot be created: {reason}", advice)


def problem_in_events(pod: Pod, events: Sequence[Object]) -> PodProblem | None:
    """Return a problem that shows only in a pod's events, such as a volume that cannot be mounted."""
    if not events or events[-1].get("type") != "Warning" or pod.is_running or pod.is_deleted:
        return None
    text = f"{pod.name} cannot start ({events[-1].get('reason')}): {events[-1].get('message')}"
    return PodProblem("other", pod.name, text, f"See `kubectl describe pod {pod.name}`.")
