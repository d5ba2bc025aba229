"""Running a user's script on the nodes, each with its TF_CONFIG."""

import json
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from tfrig.common.errors import TfrigError
from tfrig.common.job import Script
from tfrig.common.protocol import Launch, endpoint
from tfrig.common.record import Role
from tfrig.common.stacks import Snapshot
from tfrig_trainer.nodes.client import AgentClient, NodeClient
from tfrig_trainer.nodes.directory import NodeDirectory
from tfrig_trainer.nodes.loss import NodeLoss
from tfrig_trainer.record.channel import Channel, Interrupted
from tfrig_trainer.record.recorder import Recorder
from tfrig_trainer.record.requests import answer_requests
from tfrig_trainer.scripts.hang_watch import HangWatch
from tfrig_trainer.scripts.hints import Failure, explain_failure, involves_others, mirrored_alone
from tfrig_trainer.scripts.losses import LossWatch
from tfrig_trainer.scripts.output import ScriptOutput
from tfrig_trainer.scripts.positions import take_snapshot
from tfrig_trainer.scripts.task import Task
from tfrig_trainer.scripts.tracing import Tracer

#: With --on all, a worker that is idle for this long after the chief's end is only serving, and is stopped.
IDLE_SECONDS = 5.0
MAX_SERVER_RESTARTS = 5
#: For the nodes to hand over their last samples.
FINISH_SECONDS = 10.0
#: After a collective op has failed, for the other copies to print their tracebacks.
OTHERS_SECONDS = 4.0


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
            task.address = self._endpoint(task)
            self._cluster.setdefault(task.job, []).append(task.address)
        self._losses = LossWatch(recorder.now, recorder.profile.set_bad_loss)
        self._tracer = Tracer(self._tasks, recorder)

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
            except Interrupted:
                if places := self._record_positions("interrupt").describe():
                    self._recorder.event("stopped", None, f"When the run was stopped, {places}")
                raise
            finally:
                self._recorder.end_training()
                self._tracer.stop()
                wait([task.node.inspect(finish=True) for task in self._tasks], FINISH_SECONDS)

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
        launch.code, launch.profile = str(Path(script.path).parent), script.profile
        if task.job == "worker" and self._directory.nodes.gpus:
            launch.gpu_slot = task.index
        if task.runs_script:
            launch.command = [sys.executable, script.path, *script.arguments]
            launch.environment = self._script_environment(task) | script.environment
            task.output = task.node.listener = ScriptOutput(task.name, self._channel, self._losses)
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
        answer_requests(self._recorder.folder, lambda: take_snapshot(self._tasks, self._recorder.now()))
        hangs = HangWatch(self._tasks, self._tracer, self._recorder)
        if self._script.profile:
            self._tracer.start()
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
                    f"The script was still running after {self._script.timeout_seconds:g} s, and was stopped: "
                    f"{self._record_positions('timeout').describe()} See its output, or raise --timeout."
                )
            hangs.check()
            if self._script.on == "chief" and hangs.last:
                port = int(self._cluster["chief"][0].rpartition(":")[2])
                if advice := mirrored_alone(hangs.last, port):
                    raise TfrigError(advice)
            if hangs.hang and self._script.fail_on_hang:
                raise TfrigError("The script made no progress, and was stopped because of --fail-on hang.")
            time.sleep(0.05)

    def _record_positions(self, reason: Literal["timeout", "interrupt", "failure"]) -> Snapshot:
        snapshot = take_snapshot(self._tasks, self._recorder.now())
        snapshot.reason = reason
        self._recorder.profile.add_snapshot(snapshot)
        return snapshot

    def _check_script(self, task: Task) -> None:
        code = task.node.exit_code()
        if code == 0 or not (loss := task.node.failure()):
            return
        self._recorder.result.script_exit_code = 128 - code if code and code < 0 else code
        if task.node.lost:
            self._report(task, loss)
        snapshot = self._record_positions("failure")
        deadline = time.monotonic() + OTHERS_SECONDS * involves_others(self._outputs()[task.name])
        while time.monotonic() < deadline and any(other.runs_script and other.is_running for other in self._tasks):
            time.sleep(0.05)
        apart = self._directory.nodes.trainer_in_container
        failure = Failure(self._script, task.name, loss.reason, self._outputs(), snapshot, apart, task.node.shm_is_full)
        raise TfrigError(explain_failure(failure))

    def _outputs(self) -> dict[str, str]:
        return {task.name: "\n".join(task.output.last_lines.copy()) + "\n" for task in self._tasks if task.output}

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
