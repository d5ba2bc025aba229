"""Calls of kubectl, and what tfrig asks about the cluster itself: its version, its platform and the user's rights."""

import json
import re
import shutil
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import IO, Any, Literal

from tfrig.common.errors import TfrigError, Unavailable
from tfrig.common.text import itemized
from tfrig.host.console import say
from tfrig.host.machine_checks import Found

CALL_SECONDS = 30.0
ROLE_ADVICE = "Ask the cluster's administrator for the Role in docs/reference/kubernetes.md."
QUOTA_ADVICE = (
    "Fit the workers, and each service's cpus and mem_limit in the Compose file, to `kubectl describe quota`."
)
#: A Kubernetes object, as its JSON.
Object = dict[str, Any]

ClusterPlatform = Literal["openshift", "autopilot", "other"]
#: The API group that marks each platform whose pods must differ. Every user may list the groups.
_PLATFORM_GROUPS: dict[str, ClusterPlatform] = {"security.openshift.io": "openshift", "auto.gke.io": "autopilot"}

#: The first release whose StatefulSets can count from 1.
OLDEST_RELEASE = (1, 27)
#: The Role in docs/reference/kubernetes.md.
RIGHTS = {
    "pods": ("get", "list", "create", "delete"),
    "pods/exec": ("get", "create"),
    "pods/log": ("get",),
    "events": ("list",),
    "secrets": ("get", "create", "delete"),
    "services": ("get", "create", "patch", "delete"),
    "statefulsets.apps": ("get", "list", "create", "patch", "delete"),
    "networkpolicies.networking.k8s.io": ("get", "create", "patch", "delete"),
}


class KubectlFailed(TfrigError):
    """A call of kubectl failed. ``reason`` is kubectl's own message."""

    def __init__(self, text: str, reason: str, advice: str) -> None:
        super().__init__(f"{text}: {reason.rstrip('.')}.", advice=advice)
        self.reason = reason


@dataclass(frozen=True)
class Kubectl:
    """kubectl, bound to one context and namespace, so that a command is not moved by a later `use-context`."""

    context: str
    namespace: str

    def __str__(self) -> str:
        return f"context {self.context}, namespace {self.namespace}"

    def command(self, *arguments: str) -> list[str]:
        return ["kubectl", f"--context={self.context}", f"--namespace={self.namespace}", *arguments]

    def run(self, *arguments: str, data: bytes | IO[bytes] = b"", timeout_seconds: float = CALL_SECONDS) -> str:
        """Run kubectl with ``data`` as its input, and return its output. Raises Refused if it fails."""
        source: dict[str, Any] = {"input": data} if isinstance(data, bytes) else {"stdin": data}
        try:
            done = subprocess.run(self.command(*arguments), capture_output=True, timeout=timeout_seconds, **source)
        except subprocess.TimeoutExpired:
            raise self._refusal(arguments[0], f"no answer within {timeout_seconds:.0f} s") from None
        errors = done.stderr.decode(errors="replace")
        if done.returncode:
            raise self._refusal(arguments[0], error_summary(errors))
        if arguments[0] in ("apply", "create"):  # a Pod Security level, say, may only warn
            warnings = [line for line in errors.splitlines() if line.startswith("Warning:")]
            for line in dict.fromkeys(warnings):
                say(line)
        return bytes(done.stdout).decode(errors="replace")

    def get(self, *arguments: str) -> list[Object]:
        """Return the objects that exist, of those that the arguments name."""
        text = self.run("get", *arguments, "--ignore-not-found", "--output=json")
        found = json.loads(text or '{"items": []}')
        return list(found.get("items", [found]))

    def apply(self, objects: Sequence[Object]) -> None:
        flags = ["--server-side", "--force-conflicts", "--field-manager=tfrig", "--validate=false"]
        self.run("apply", *flags, "--filename=-", data=_as_list(objects))

    def create(self, new: Object, *flags: str) -> None:
        self.run("create", *flags, "--filename=-", data=_as_list([new]))

    def delete(self, *arguments: str) -> None:
        """Delete objects, without waiting until they are gone."""
        self.run("delete", *arguments, "--ignore-not-found", "--wait=false")

    def execute(self, pod: str, command: Sequence[str], container: str | None = None, **options: Any) -> str:
        """Run a command in a pod, and return its output. ``options`` are those of run()."""
        flags = []
        if "data" in options:
            flags.append("--stdin")
        if container:
            flags.append(f"--container={container}")
        return self.run("exec", *flags, pod, "--", *command, **options)

    def _refusal(self, verb: str, reason: str) -> KubectlFailed:
        if "cannot " in reason and "forbidden" in reason.lower():
            advice = ROLE_ADVICE
        elif "quota" in reason:
            advice = QUOTA_ADVICE
        elif any(word in reason for word in ("nvalid", "violates", "schema", "unknown field", "typed patch")):
            advice = "Check x-kubernetes, cpus and mem_limit in the Compose file."
        else:
            advice = "Check `kubectl get pods`, and that this is the context that you mean."
        return KubectlFailed(f"`kubectl {verb}` failed in {self}", reason, advice)


def current_kubectl() -> Kubectl:
    """Return a Kubectl for the current context and namespace, or raise Unavailable."""
    if not shutil.which("kubectl"):
        raise Unavailable("TFRIG_RUNTIME is kubernetes, and kubectl is not installed.", advice="Install kubectl.")
    view = ["kubectl", "config", "view", "--minify", "--output=json"]
    try:
        done = subprocess.run(view, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=CALL_SECONDS)
        (context,) = json.loads(done.stdout)["contexts"]
    except subprocess.TimeoutExpired:
        raise Unavailable("kubectl does not answer.", advice="Check `kubectl config view`.") from None
    except (ValueError, KeyError, TypeError):
        raise Unavailable(
            f"kubectl has no current context ({error_summary(done.stderr)}).",
            advice="Set KUBECONFIG, or choose one with `kubectl config use-context`.",
        ) from None
    return Kubectl(context["name"], context["context"].get("namespace") or "default")


def error_summary(errors: str) -> str:
    """Return the first three distinct lines of kubectl's standard error. Its log lines count only if they are all."""
    lines = [line.strip() for line in errors.splitlines() if line.strip() and not line.startswith("Warning:")]
    plain = [line.removeprefix("error: ") for line in lines if not _is_log_line(line)]
    distinct = list(dict.fromkeys(plain or lines))
    return " ".join(distinct[:3]) or "it said nothing"


def _is_log_line(line: str) -> bool:
    """Return whether the line starts with a severity and a date, as in E1229 15:04:05."""
    return line[0] in "EWI" and line[1:5].isdigit()


def _as_list(objects: Sequence[Object]) -> bytes:
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}).encode()


def detect_platform(kubectl: Kubectl) -> ClusterPlatform:
    groups = json.loads(kubectl.run("get", "--raw=/apis"))["groups"]
    for group in groups:
        if group["name"] in _PLATFORM_GROUPS:
            return _PLATFORM_GROUPS[group["name"]]
    return "other"


def check_server(kubectl: Kubectl) -> Found:
    """Report the server's version to `tfrig doctor`, or raise TfrigError if it is too old."""
    version = json.loads(kubectl.run("get", "--raw=/version"))["gitVersion"]
    text = f"Kubernetes {version} in {kubectl}."
    release = tuple(int(number) for number in re.findall(r"\d+", version)[:2])
    if release < OLDEST_RELEASE:
        raise TfrigError(text, advice=f"Use a cluster of release {OLDEST_RELEASE[0]}.{OLDEST_RELEASE[1]} or later.")
    return Found(text)


def check_rights(kubectl: Kubectl) -> Found:
    """Raise TfrigError, for `tfrig doctor`, unless this user has every right that tfrig needs."""

    def is_allowed(right: tuple[str, str]) -> bool:
        verb, path = right
        resource, _, subresource = path.partition("/")
        try:
            kubectl.run("auth", "can-i", verb, resource, f"--subresource={subresource}")
        except KubectlFailed:
            return False
        return True

    check_server(kubectl)  # a server that does not answer would seem to refuse everything
    rights = [(verb, resource) for resource, verbs in RIGHTS.items() for verb in verbs]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(is_allowed, rights))
    lacking = [" ".join(right) for right, allowed in zip(rights, answers, strict=True) if not allowed]
    if lacking:
        raise TfrigError(f"This user may not {itemized(lacking)}.", advice=ROLE_ADVICE)
    return Found("This user has every permission that tfrig needs in that namespace.")
