"""tfrig's commands on Kubernetes."""

import secrets
import shlex
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from tfrig.common.errors import InputError, TfrigError
from tfrig.common.job import Nodes
from tfrig.common.protocol import GRPC_PORT
from tfrig.common.run_folder import RunFolder
from tfrig.environments.cluster_image import check_image_upload
from tfrig.environments.interpreter import describe_with
from tfrig.host.console import say
from tfrig.host.machine_checks import Checks, Found
from tfrig.host.project import Project
from tfrig.plan.request import RunRequest, Shape
from tfrig.runs.folders import add_note
from tfrig.runtimes.contract import NodeStatus, Prepared, Runtime
from tfrig.runtimes.inspection import SHELL, find_node, node_for_shell
from tfrig.runtimes.kubernetes.kubectl import (
    Kubectl,
    KubectlFailed,
    check_rights,
    check_server,
    current_kubectl,
    error_summary,
)
from tfrig.runtimes.kubernetes.manifests import NODE_ROLES, check_name
from tfrig.runtimes.kubernetes.pod_connection import pod_endpoint
from tfrig.runtimes.kubernetes.pod_settings import read_settings
from tfrig.runtimes.kubernetes.pod_status import Pod, creation_problems
from tfrig.runtimes.kubernetes.pod_watch import END_SECONDS, await_gone, await_pods
from tfrig.runtimes.kubernetes.stateful_sets import StatefulSets
from tfrig.runtimes.kubernetes.trainer_pod import TrainerPod, clear_trainer, is_followed, require_own_run
from tfrig.runtimes.script_python import provide_python
from tfrig.runtimes.transfer import Upload
from tfrig.runtimes.tunnel import CONNECTION_ERRORS, ORDER_SECONDS, Tunnel

_PRIVILEGED_FAULTS = ("pause", "disconnect", "slow")


class KubernetesRuntime(Runtime):
    name = "kubernetes"
    has_lasting_nodes = True

    def __init__(self, project: Project, file: Path) -> None:
        check_name(project.name)
        self._project = project
        self._kubectl = current_kubectl()
        self._nodes = StatefulSets(self._kubectl, project, file)

    def checks(self, shape: Shape) -> Checks:
        def check_file() -> Found:
            read_settings(self._nodes.file)
            return Found(f"{self._nodes.file}.")

        return {
            "cluster": lambda: check_server(self._kubectl),
            "rights": lambda: check_rights(self._kubectl),
            "compose file": check_file,
            "images": check_image_upload,
        }

    def up(self, shape: Shape, runs: Path) -> None:
        self._say_where()
        trainer = self._nodes.trainer()
        if trainer and not is_followed(self._project, trainer):
            clear_trainer(self._kubectl, self._project)
        if self._project.active_run() and self._nodes.existing().sets:
            self._nodes.resize(shape)
        else:
            self._nodes.up(shape)

    def down(self) -> bool:
        self._say_where()
        return self._nodes.down()

    def status(self) -> list[NodeStatus]:
        state = self._nodes.existing().state
        pods = [pod for pod in self._nodes.pods(with_missing=True) if pod.role != "trainer"]
        agents = self._nodes.ask_agents(pods, state)
        not_created = creation_problems(self._kubectl, [pod.name for pod in pods if not pod.exists])
        statuses = []
        for pod in pods:
            agent = agents.get(pod.name)
            gpus = agent.gpus if agent and pod.role == "worker" and state.gpus else []
            status = NodeStatus(
                name=pod.name,
                role=pod.role,
                target=f"grpc://{pod.name}.{self._project.name}-{pod.role}:{GRPC_PORT}",
                cpus=agent.cpus if agent else None,
                gpu=gpus[0] if gpus else None,
                health=not_created[pod.name].condition if pod.name in not_created else pod.health,
            )
            statuses.append(status)
        return statuses

    def logs(self) -> dict[str, str]:
        def read(pod: Pod) -> str:
            try:
                return self._kubectl.run("logs", pod.name, f"--container={pod.role}")
            except KubectlFailed as error:
                return f"tfrig: its log cannot be read: {error.reason}\n"

        pods = [pod for pod in self._nodes.pods() if pod.role != "trainer"]
        with ThreadPoolExecutor(8) as pool:
            return dict(zip((pod.name for pod in pods), pool.map(read, pods), strict=True))

    def fault(self, kind: str, node: str) -> str:
        self._say_where()
        if kind in _PRIVILEGED_FAULTS:
            raise InputError(
                f"The fault {kind} cannot work on Kubernetes: it needs rights over the pod's machine, and tfrig asks "
                "for none. Use kill, or rehearse it on Docker."
            )
        if kind not in ("kill", "clear"):
            raise InputError(f"There is no fault {kind!r}. Choose kill or clear.")
        pod = find_node(self._nodes.pods(with_missing=True), node, self._project.name)
        return self._kill(pod) if kind == "kill" else self._clear_faults(pod)

    def _kill(self, pod: Pod) -> str:
        if not pod.is_running:
            raise InputError(f"{pod.name} is not running: {pod.health}. `tfrig fault clear {pod.name}` waits for it.")
        if trainer := self._nodes.trainer():
            require_own_run(self._kubectl, self._project, trainer)
        sentence = f"{pod.name} was killed."
        if run := self._project.active_run():
            add_note(run, "fault-kill", pod.name, sentence)
        if pod.role == "trainer":  # through its service, since a deleted pod would save first
            _kill_trainer(self._kubectl, self._project.name, pod)
            return sentence
        self._kubectl.delete("pods", pod.name, "--grace-period=1")
        await_gone(self._kubectl, self._project.name, {pod.uid}, END_SECONDS)
        return f"{sentence} Kubernetes starts a new pod in its place."

    def _clear_faults(self, pod: Pod) -> str:
        """Wait for the successor of a node that was killed. No other fault can have been applied."""
        sentence = f"{pod.name} was cleared of faults."
        if run := self._project.active_run():
            add_note(run, "fault-clear", pod.name, sentence)
        if pod.role != "trainer":
            await_pods(self._kubectl, self._project.name, {pod.name: None})
        return sentence

    def shell(self, node: str | None, command: Sequence[str]) -> int:
        pod, own = node_for_shell(self._nodes.pods(), node, self._project, is_interactive=not command)
        if not pod.is_running:
            raise InputError(f"{pod.name} is not running: {pod.health}. Wait for it, or see `tfrig status`.")
        command = command or SHELL
        setup = [f"export {key}={shlex.quote(value)}" for key, value in own.variables.items()]
        if own.folder:
            setup.append(f"cd {shlex.quote(own.folder)}")
        if setup:
            # Values may be secrets, so they stay off the command line, which the API server logs.
            file = f"/tmp/.tfrig-shell-{secrets.token_hex(4)}"
            write = ["sh", "-c", f"umask 077; cat > {file}"]
            self._kubectl.execute(pod.name, write, pod.role, data="\n".join(setup).encode())
            command = ["sh", "-c", f'. {file}; /bin/rm {file}; exec "$@"', "sh", *command]
        flags = ["--stdin", "--quiet", f"--container={pod.role}"]
        if sys.stdin.isatty() and sys.stdout.isatty():
            flags.append("--tty")
        return subprocess.call(self._kubectl.command("exec", *flags, pod.name, "--", *command))

    def prepare(self, shape: Shape, request: RunRequest, folder: RunFolder) -> Prepared:
        self._say_where()
        project = self._project.name
        upload = Upload(request, folder)
        if request.online:
            say("--online changes nothing here: pods reach what the cluster lets them, and no download is kept.")
        clear_trainer(self._kubectl, self._project)
        manifests, counts, cluster_image = self._nodes.up(shape, request.image, upload.mounts)
        node_paths = upload.node_paths
        has_gpus = bool(manifests.state.gpus)
        if request.image or request.requirements:
            base = describe_with(request.image or cluster_image.name, self._run_in_first_worker)
            node_paths, packages = provide_python(node_paths, request, base, has_gpus)
            upload.add_packages(packages)
        nodes = Nodes(
            trainer_name=f"{project}-trainer",
            workers=0 if request.single else counts["worker"],
            ps=0 if request.single else counts["ps"],
            gpus=has_gpus,
            services={role: f"{project}-{role}" for role in NODE_ROLES},
            in_containers=True,
            host_pattern="{name}.{service}",
            delivers_in_place=True,
            # A cluster's name server may keep an old answer for 30 s, and a new machine has to pull the image.
            patience=4,
            advice_for_lost_node="`tfrig status` shows why it is not ready.",
            deliveries=upload.deliveries,
        )
        if has_gpus and request.single:
            say(
                "Under --on single the trainer's pod asks for a GPU, and the idle workers keep theirs. Use --workers 1."
            )
        return Prepared(
            nodes,
            node_paths,
            lambda job: TrainerPod(self._kubectl, self._project, manifests, cluster_image, upload, job, folder),
        )

    def _run_in_first_worker(self, python: str, code: str) -> str:
        return self._kubectl.execute(f"{self._project.name}-worker-1", [python, "-c", code])

    def _say_where(self) -> None:
        say(f"Kubernetes: {self._kubectl}.")


def _kill_trainer(kubectl: Kubectl, project: str, pod: Pod) -> None:
    """Have the pod's service kill its trainer. Raises TfrigError if the request did not get there."""
    with closing(Tunnel(pod_endpoint(kubectl, project, pod.python), ORDER_SECONDS)) as tunnel:
        try:
            tunnel.post("/kill")
        except CONNECTION_ERRORS:
            reason = error_summary(tunnel.relay_errors())
            raise TfrigError(f"{pod.name} could not be reached ({reason}). Check `kubectl get pods`.") from None
