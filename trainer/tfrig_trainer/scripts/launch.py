"""Running a user's script on the nodes, each with its TF_CONFIG."""

import json
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tfrig.common.errors import TfrigError
from tfrig.common.job import Script
from tfrig.common.protocol import Launch, endpoint
from tfrig.common.record import Role
from tfrig_trainer.nodes.client import AgentClient, NodeClient
from tfrig_trainer.nodes.directory import NodeDirectory
from tfrig_trainer.nodes.loss import NodeLoss
from tfrig_trainer.record.channel import Channel
from tfrig_trainer.record.recorder import Recorder
from tfrig_trainer.scripts.hints import explain_failure
from tfrig_trainer.scripts.output import ScriptOutput

#: With --on all, a worker that is idle for this long after the chief's end is only serving, and is stopped.
IDLE_SECONDS = 5.0
MAX_SERVER_RESTARTS = 5


@dataclass
class Task:
    job: str
    index: int
    node: AgentClient
    runs_script: bool
    starting: Future[None] | None = None
    down: bool = False
    output: ScriptOutput | None = None

    @property
    def name(self) -> str:
        return self.node.address.name


class ScriptRun:
    def __init__(self, script: Script, directory: NodeDirectory, recorder: Recorder, channel: Channel) -> None:
        self._script = script
        self._directory = directory
        self._recorder = recorder
        self._channel = channel
        self._restarts: Counter[str] = Counter()
        self._tasks = self._assign_tasks(directory.gather(every_worker=True))
        self._cluster: dict[str, list[str]] = {}
        for task in self._tasks if script.on != "single" else ():
            self._cluster.setdefault(task.job, []).append(self._endpoint(task))

    def run(self) -> None:
        with self._code_in_reach():
            servers = [task for task in self._tasks if not task.runs_script]
            for task in servers:
                self._launch(task)
            for task in servers:
                self._await_start(task)
            for task in self._tasks:
                if task.runs_script:
                    self._launch(task)
            self._recorder.begin_phase("script")
            self._recorder.begin_training()
            try:
                self._watch()
            finally:
                self._recorder.end_training()

    def _assign_tasks(self, gathered: dict[Role, list[NodeClient]]) -> list[Task]:
        on = self._script.on
        tasks = [] if on == "workers" else [Task("chief", 0, self._directory.own, runs_script=True)]
        roles: tuple[Role, ...] = ("worker",) if on == "workers" else ("ps", "worker")
        for role in roles:
            for index, node in enumerate(gathered[role]):
                assert isinstance(node, AgentClient)
                tasks.append(Task(role, index, node, runs_script=on != "chief"))
        return tasks

    def _endpoint(self, task: Task) -> str:
        if task.job == "chief":
            return endpoint(self._directory.own_host(), self._directory.own_port())
        address = task.node.address
        # The name of a service's replica, unlike its address, is the same when it comes back.
        return endpoint(address.name if self._directory.nodes.services else address.host, address.port)

    def _launch(self, task: Task) -> None:
        script, folder = self._script, str(self._recorder.folder.script_cwd)
        launch = Launch(folder=folder, environment=script.environment, all_gpus=script.on == "single")
        if task.job == "worker" and self._directory.nodes.gpus:
            launch.gpu_slot = task.index
        if task.runs_script:
            launch.command = [sys.executable, script.path, *script.arguments]
            launch.environment = self._script_environment(task) | script.environment
            task.output = task.node.listener = ScriptOutput(task.name, self._channel)
        else:
            # Without the chief: it need not run a server, and a session would wait for it for ever.
            launch.cluster = {job: dict(enumerate(tasks)) for job, tasks in self._cluster.items() if job != "chief"}
            launch.job, launch.index = task.job, task.index
        task.starting = task.node.launch(launch)

    def _script_environment(self, task: Task) -> dict[str, str]:
        environment = {"TFRIG_RUN_DIR": str(self._recorder.folder.path), "PYTHONUNBUFFERED": "1"}
        environment["TF_CPP_MIN_LOG_LEVEL"] = "1"  # with warnings, which our own servers leave out
        if self._cluster:
            config = {"cluster": self._cluster, "task": {"type": task.job, "index": task.index}}
            environment |= {"TF_CONFIG": json.dumps(config), "TFRIG_TARGET": f"grpc://{self._cluster['worker'][0]}"}
        if task.job == "chief":
            environment["GRPC_FAIL_FAST"] = "use_caller"  # or ClusterCoordinator never learns of a lost worker
        return environment

    def _await_start(self, task: Task) -> None:
        assert task.starting is not None
        while not task.starting.done() and not task.node.lost:
            self._channel.check_stop()
            time.sleep(0.02)
        if problem := task.node.lost.reason if task.node.lost else task.starting.exception():
            raise TfrigError(f"{task.name} could not start: {problem}. See its log in the run's folder.")

    def _watch(self) -> None:
        scripts = [task for task in self._tasks if task.runs_script]
        for task in scripts:
            self._await_start(task)
        started, chief_ended = time.monotonic(), None
        while True:
            self._channel.check_stop()
            for task in self._tasks:
                self._check_script(task) if task.runs_script else self._keep_serving(task)
            running = [task for task in scripts if task.node.exit_code() is None and task.job != "ps"]
            if self._script.on == "all" and scripts[0] not in running:
                chief_ended = chief_ended or time.monotonic()
                if time.monotonic() - chief_ended > IDLE_SECONDS:
                    running = [task for task in running if not task.node.is_idle(IDLE_SECONDS)]
            if not running:
                self._recorder.result.script_exit_code = 0
                return
            if self._script.timeout_seconds and time.monotonic() - started > self._script.timeout_seconds:
                raise TfrigError(
                    f"The script was still running on {', '.join(task.name for task in running)} after "
                    f"{self._script.timeout_seconds:g} s, and was stopped. See its output, or raise --timeout."
                )
            time.sleep(0.05)

    def _check_script(self, task: Task) -> None:
        code = task.node.exit_code()
        if code == 0 or not (loss := task.node.failure()):
            return
        self._recorder.result.script_exit_code = 128 - code if code and code < 0 else code
        if task.node.lost:
            self._report(task, loss)
        hint = explain_failure("\n".join(task.output.last_lines if task.output else ()), self._script)
        raise TfrigError(f"The script failed on {task.name}: {loss.reason}. {hint}")

    def _keep_serving(self, task: Task) -> None:
        """Only the script's end ends the run. A node that comes back gets its old place in the cluster."""
        if task.starting and not task.starting.done() and not task.node.lost:
            return
        if task.down and task.starting and not task.node.failure() and not task.starting.exception():
            task.down = False
            self._recorder.event(f"{task.job}-joined", task.name, f"{task.name} is serving again.")
        if not (loss := task.node.failure()) and not task.down:
            return
        if loss and not task.down:
            task.down, task.starting = True, None
            self._report(task, loss)
        for node in self._directory.alive(task.node.address.role):
            if node.address.name == task.name and self._restarts[task.name] < MAX_SERVER_RESTARTS:
                assert isinstance(node, AgentClient)
                self._restarts[task.name] += node is task.node
                task.node = node
                self._launch(task)

    def _report(self, task: Task, loss: NodeLoss) -> None:
        self._recorder.event(loss.event_kind(task.job), task.name, f"{task.name} was lost: {loss.reason}.")

    @contextmanager
    def _code_in_reach(self) -> Iterator[None]:
        """The script works in a folder that it can write to. Links there let it read its own files by name."""
        folder = self._recorder.folder
        folder.script_cwd.mkdir()
        links = [folder.script_cwd / entry.name for entry in Path(self._script.path).parent.iterdir()]
        for link in links:
            with suppress(OSError):  # a file system without links
                link.symlink_to(Path(self._script.path).with_name(link.name))
        try:
            yield
        finally:
            for link in links:
                if link.is_symlink():
                    link.unlink()
            with suppress(OSError):  # unless the script wrote there
                folder.script_cwd.rmdir()
            for path in (folder.result, folder.report):  # tfrig is about to write its own
                if path.exists():
                    path.rename(path.with_name(f"script-{path.name}"))
