"""Running a user's script on the nodes: starting its tasks, watching them, and restarting them after a failure.

`--on` decides which tasks run the script. The chief is on the trainer's own node.

    chief     The chief runs it. The ps tasks and the workers are plain TensorFlow servers.
    workers   Every worker runs it. There is no chief and no ps.
    all       The chief, every ps task and every worker run it.
    single    The chief runs it alone, without TF_CONFIG.

An evaluator runs it too, beside the chief. It is no part of the cluster in TF_CONFIG.
"""

import logging
import secrets
import time
from collections import Counter
from concurrent.futures import wait
from contextlib import nullcontext
from pathlib import Path
from typing import Literal

from tfrig.common.chief import as_sentence, describe_tasks
from tfrig.common.errors import TfrigError
from tfrig.common.job import Script
from tfrig.common.node_names import match_node
from tfrig.common.protocol import Launch, endpoint
from tfrig.common.result import Role
from tfrig.common.run_folder import RunFolder
from tfrig.common.stacks import Snapshot
from tfrig.common.update_size import needs_reference
from tfrig_trainer.channel import Channel, Interrupted
from tfrig_trainer.nodes.directory import NodeDirectory
from tfrig_trainer.nodes.node_client import INSPECT_SECONDS, AgentClient, NodeClient, NodeLoss
from tfrig_trainer.recorder import Recorder
from tfrig_trainer.scripts.debugger import DebuggerLink
from tfrig_trainer.scripts.error_hints import (
    Failure,
    cluster_has_no_chief,
    explain_failure,
    explain_waiting_chief,
    has_collective_error,
)
from tfrig_trainer.scripts.evaluator import EvaluatorWatch
from tfrig_trainer.scripts.script_folders import HomeFolders, working_folder
from tfrig_trainer.scripts.script_output import LossWatch, ScriptOutput
from tfrig_trainer.scripts.shown_output import ShownOutput
from tfrig_trainer.scripts.tasks import GpuCheck, Task, launch_for, take_snapshot
from tfrig_trainer.scripts.tracing import Tracer
from tfrig_trainer.scripts.watchdog import HangWatch, IdleWatch

log = logging.getLogger(__name__)

#: Check on the tasks this often.
CHECK_SECONDS = 0.05
#: Between checks, look this often for the script's end, which is far cheaper.
EXIT_POLL_SECONDS = 0.01
#: Restart a server on the same node at most this many times.
MAX_SERVER_RESTARTS = 5
#: Wait this long for the nodes to hand over their last samples.
FINISH_SECONDS = 10.0
#: After a collective op has failed, wait this long for the other tasks to print their tracebacks.
TRACEBACK_SECONDS = 4.0
SILENT_SECONDS = 2.5
#: Under --stop-after, wait this long for the first step.
FIRST_STEP_SECONDS = 900
#: A check's run on one worker gets as long as the script took to its first step, and this much more.
REFERENCE_SECONDS = 20


class AttemptFailed(TfrigError):
    """The script failed or a node was lost, which a restart may get over."""

    def __init__(self, message: str, node: str) -> None:
        super().__init__(message)
        self.node = node


class ScriptRun:
    """One run of a script, with up to `script.restarts` restarts. Making it waits for the nodes."""

    def __init__(self, script: Script, directory: NodeDirectory, recorder: Recorder, channel: Channel) -> None:
        self._folder = RunFolder(Path(script.run_folder)) if script.run_folder else recorder.folder
        # Python may import a module through the links in the working folder, so paths there are the user's code too.
        self._script = script.model_copy(update={"code": [*script.code, str(self._folder.script_cwd)]})
        self._directory = directory
        self._recorder = recorder
        self._channel = channel
        self._server_restarts: Counter[str] = Counter()
        self._restarts = 0
        self._is_reference = False
        self._hash_key = secrets.token_hex(16)
        self._tasks = self._assign_tasks(directory.gather(every_worker=True))
        self._cluster: dict[str, list[str]] = {}  # as in TF_CONFIG
        if script.on != "single" and not script.is_plain:
            self._form_cluster()
        self._shown = self._choose_output()
        self._homes: HomeFolders | None = None
        if script.home is not None and "HOME" not in script.environment:
            self._homes = HomeFolders(script.home, recorder.folder)
        self._began_at: float | None = None  # --timeout counts from the first attempt
        self._has_mentioned_silence = False
        self._next_reminder_seconds = 30.0
        self._losses: LossWatch  # each attempt makes its own

    def run(self) -> None:
        """Return once the script has succeeded. Raise TfrigError if it fails, and Interrupted if the run is stopped."""
        # Where nodes share no folder, each has received the working folder with its files.
        with nullcontext() if self._script.run_folder else working_folder(self._script, self._folder):
            try:
                self._attempt_with_restarts()
            finally:
                self._recorder.end_training()
            has_workers = len(self._cluster.get("worker", ())) > 1
            if self._script.is_check and has_workers and needs_reference(self._recorder.profile.evidence()):
                self._run_reference()

    def _run_reference(self) -> None:
        """Run a check's script again on one worker, for a few steps. If that fails, a check only stays unmade."""
        self._recorder.say("Taking a few steps on one worker, to compare the size of an update.")
        first_step_at = min((log.first.at for log in self._recorder.profile.steps().values()), default=0)
        start_seconds = first_step_at - (self._recorder.result.setup_seconds or 0)
        self._recorder.profile.begin_reference()
        self._recorder.begin_phase("reference")
        self._is_reference = True
        for task in self._tasks:
            task.node.listener = None
        wait([task.node.stop() for task in self._tasks], FINISH_SECONDS + INSPECT_SECONDS)
        self._recorder.begin_logs("reference")
        self._tasks = [task for task in self._tasks if task.address and (task.job != "worker" or task.index == 0)]
        self._form_cluster()
        try:
            self._start_tasks()
            scripts = [task for task in self._tasks if task.runs_script and task.job != "ps"]
            for task in scripts:
                self._await_start(task)
            deadline = time.monotonic() + max(0, start_seconds) + REFERENCE_SECONDS
            # The probes end a copy after its first steps. A chief may also end without any, or wait for ever.
            while time.monotonic() < deadline and scripts[-1].is_running:
                self._channel.check_stop()
                time.sleep(CHECK_SECONDS)
        except TfrigError:
            log.debug("The run on one worker could not start", exc_info=True)
        wait([task.node.inspect(finish=True) for task in self._tasks], FINISH_SECONDS)

    def _attempt_with_restarts(self) -> None:
        while True:
            try:
                self._attempt()
                return
            except AttemptFailed as failure:
                if self._can_restart():
                    self._prepare_restart(failure)
                elif self._restarts:
                    raise TfrigError(f"{failure} All {self._restarts + 1} starts failed.") from None
                else:
                    raise

    def _can_restart(self) -> bool:
        return self._restarts < self._script.restarts

    def _attempt(self) -> None:
        self._losses = LossWatch(self._recorder.now, self._recorder.profile.set_bad_loss)
        self._check_gpus()
        self._start_tasks()
        tracer = Tracer(self._tasks, self._recorder)
        will_restart = False
        try:
            self._watch(tracer)
        except AttemptFailed:
            will_restart = self._can_restart()
            raise
        except Interrupted:
            if positions := describe_tasks(self._record_snapshot("interrupt")):
                self._recorder.event("stopped", None, f"When the run was stopped, {positions}")
            raise
        finally:
            self._shown.release(everything=True)
            if not will_restart:
                self._recorder.end_training()
            tracer.stop()
            wait([task.node.inspect(finish=True) for task in self._tasks], FINISH_SECONDS)
            if self._homes and self._script.online:
                self._homes.record_complete_files(self._tasks)

    def _prepare_restart(self, failure: AttemptFailed) -> None:
        """Stop every process, so that no new one finds an old one's server, and wait for lost nodes to return."""
        self._restarts += 1
        if not any(task.node.lost for task in self._tasks):  # a lost node has been reported already
            self._recorder.say(str(failure))
        wait([task.node.stop() for task in self._tasks], FINISH_SECONDS + INSPECT_SECONDS)
        for task in self._tasks:
            if task.node.lost:
                self._recorder.say(f"Waiting for {task.name} to answer again.")
                node = self._directory.await_return(task.node.address)
                assert isinstance(node, AgentClient)
                task.node = node
                wait([node.stop()], INSPECT_SECONDS)  # one that was only cut off for a moment still has its process
            task.is_down = False
            task.output = None
        if self._homes and self._script.online:
            self._homes.remove_partial_downloads(self._tasks)
        self._recorder.profile.forget_start()
        self._recorder.result.script_exit_code = None
        detail = f"Restart {self._restarts} of {self._script.restarts}, after a failure on {failure.node}."
        self._recorder.event("restart", failure.node, f"{detail} Every task starts again.")

    # ---- Starting the tasks

    def _assign_tasks(self, nodes: dict[Role, list[NodeClient]]) -> list[Task]:
        """Return the tasks, with the chief first if there is one."""
        tasks = []
        roles: list[Role] = ["worker"]
        if self._script.on != "workers":
            tasks.append(Task("chief", 0, self._directory.own, runs_script=True))
            roles = ["ps", "worker"]
        for role in roles:
            for index, node in enumerate(nodes[role]):
                assert isinstance(node, AgentClient)
                tasks.append(Task(role, index, node, runs_script=self._script.on != "chief"))
        if self._script.evaluator:
            tasks.append(Task("evaluator", 0, self._directory.add_evaluator(), runs_script=True))
        return tasks

    def _choose_output(self) -> ShownOutput:
        scripts = [task for task in self._tasks if task.runs_script]
        only = None
        if self._script.show:
            only = match_node([task.name for task in scripts], self._script.show, "For --show, this script")
        labels = {task.name: "chief" for task in scripts if task.job == "chief" and task.address}

        def send(name: str, lines: list[str]) -> None:
            self._channel.output(labels.get(name, name), lines)

        return ShownOutput(send, [task.name for task in scripts if task.job == "worker"], only)

    def _form_cluster(self) -> None:
        self._cluster = {}
        for task in self._tasks:
            if task.job != "evaluator":
                task.address = self._address_of(task)
                self._cluster.setdefault(task.job, []).append(task.address)

    def _address_of(self, task: Task) -> str:
        if task.job == "chief":
            return endpoint(self._directory.own_host(), self._directory.own_port())
        return endpoint(self._directory.stable_host(task.node.address), task.node.address.port)

    def _gets_gpus(self, task: Task) -> bool:
        """Return whether --gpus applies to this task."""
        return self._directory.nodes.gpus and (task.job == "worker" or self._script.on == "single")

    def _check_gpus(self) -> None:
        """Fail with the cause if a task's TensorFlow could not use the GPU that the task is given."""
        checks = [GpuCheck(task, self._plan_launch(task)) for task in self._tasks if self._gets_gpus(task)]
        for check in checks:
            self._await_start(check.task)
            while not check.is_over():
                self._channel.check_stop()
                time.sleep(CHECK_SECONDS)

    def _start_tasks(self) -> None:
        """Start the servers and the script, and return once the servers listen.

        Forked servers listen long before a script has imported TensorFlow, so the script starts at the same time.
        It starts after any other servers, and in a restart, when a node may still be starting itself.
        """
        servers = [task for task in self._tasks if not task.runs_script]
        scripts = [task for task in self._tasks if task.runs_script]
        for task in servers:
            self._launch(task)
        are_forked = bool(servers) and all(_is_forked(self._plan_launch(task)) for task in servers)
        starts_together = are_forked and self._restarts == 0
        if not starts_together:
            for task in servers:
                self._await_start(task)
        for task in scripts:
            self._launch(task)
        started_at = self._recorder.now()
        if starts_together:
            # If a server fails, the script is stopped. That request must not overtake the one that starts it.
            wait([task.starting for task in scripts if task.starting], FINISH_SECONDS)
            for task in servers:
                self._await_start(task)
        if not self._is_reference:
            self._recorder.begin_phase("script", started_at)
            self._recorder.begin_training(started_at)

    def _plan_launch(self, task: Task) -> Launch:
        launch = launch_for(task, self._script, self._cluster, self._folder)
        launch.hash_key = self._hash_key
        if task.runs_script and self._is_reference:
            launch.probes = "reference"
        if task.job == "worker" and self._gets_gpus(task):
            launch.gpu_slot = task.index
        if task.node.address.has_gpu:  # a `tfrig server` keeps the GPUs that it was started with
            launch.all_gpus = True
        if task.runs_script and self._homes:
            launch.environment = self._homes.create(task) | launch.environment
        return launch

    def _launch(self, task: Task) -> None:
        launch = self._plan_launch(task)
        if task.runs_script and not self._is_reference:
            on_exhausted = self._recorder.profile.set_steps_wanted
            task.output = ScriptOutput(task.name, self._channel, self._shown, self._losses, on_exhausted)
            task.node.listener = task.output
        task.starting = task.node.launch(launch)

    def _await_start(self, task: Task) -> None:
        assert task.starting is not None
        while not task.starting.done() and not task.node.lost:
            self._channel.check_stop()
            wait([task.starting], CHECK_SECONDS)
        loss = task.node.lost
        problem = loss.reason if loss else task.starting.exception()
        if problem:
            message = f"{task.name} could not start: {problem}. See its log in the run's folder."
            raise AttemptFailed(message, task.name) if task.node.lost else TfrigError(message)

    # ---- Watching them

    def _watch(self, tracer: Tracer) -> None:
        """Return once the script has ended on the chief and the workers, is only idle there, or has been measured."""
        for task in self._tasks:
            if task.runs_script:
                self._await_start(task)
        if self._began_at is None:
            self._began_at = time.monotonic()
            self._channel.answerers["stacks"] = lambda: take_snapshot(self._tasks, self._recorder.now())
        hang_watch = HangWatch(self._tasks, tracer, self._recorder)
        debugger = DebuggerLink(self._tasks, self._channel, self._recorder, self._shown)
        idle_watch: IdleWatch | None = None
        if self._script.profile:
            tracer.start()
        while True:
            self._channel.check_stop()
            for task in list(self._tasks):  # a check may remove the chief
                if task.runs_script:
                    self._check_script(task)
                else:
                    self._check_server(task)
            self._shown.release()
            if debugger.tend():
                hang_watch.excuse()
                idle_watch = None
            awaited = [task for task in self._tasks if task.runs_script and task.job not in ("ps", "evaluator")]
            # A task that has failed since its check counts as running, so that the next check reports it.
            running = [task for task in awaited if task.node.exit_code() != 0]
            if not running:
                break
            chief = awaited[0]  # the first worker, in a cluster without a chief
            if self._script.on == "all" and chief not in running:
                idle_watch = idle_watch or IdleWatch(self._recorder.now())
                if snapshot := idle_watch.all_idle(running, self._recorder.now()):
                    where = as_sentence(describe_tasks(snapshot))
                    self._recorder.say(f"The chief has ended, so the idle tasks are stopped. {where}".strip())
                    break
            if self._is_measured(self._began_at):
                return
            self._mention_silence(self._began_at)
            self._check_timeout(self._began_at)
            self._check_progress(hang_watch)
            _sleep_until_exit(running, CHECK_SECONDS)
        if self._script.evaluator and not self._script.is_check:
            tracer.stop()
            self._await_evaluator(debugger, self._began_at)
        self._recorder.result.script_exit_code = 0

    def _await_evaluator(self, debugger: DebuggerLink, began_at: float) -> None:
        """Return once the evaluator has ended, or has nothing left to evaluate."""
        evaluator = self._tasks[-1]
        self._shown.release(everything=True)
        if evaluator.is_running:
            self._recorder.say("Training has ended. Waiting for the evaluator's last evaluation.")
        self._recorder.end_training()
        watch = EvaluatorWatch(evaluator, self._recorder.now())
        while evaluator.node.exit_code() != 0:
            self._channel.check_stop()
            self._check_script(evaluator)
            self._check_timeout(began_at)
            if not debugger.tend() and (verdict := watch.verdict(self._recorder.now())):
                self._recorder.say(verdict)
                return
            time.sleep(CHECK_SECONDS)

    def _is_measured(self, began_at: float) -> bool:
        """Return whether the time of --stop-after is over, and say so."""
        seconds = self._script.stop_after_seconds
        if not seconds:
            return False
        logs = self._recorder.profile.steps().values()
        if not logs:
            waited_seconds = time.monotonic() - began_at
            if waited_seconds > self._next_reminder_seconds:
                self._next_reminder_seconds *= 2
                self._recorder.say(f"No training step in {waited_seconds:.0f} s. --stop-after counts from the first.")
            if waited_seconds > FIRST_STEP_SECONDS:
                raise TfrigError(
                    f"--stop-after counts from the first training step, and there was none in {FIRST_STEP_SECONDS} s: "
                    f"{describe_tasks(self._record_snapshot('timeout'))} "
                    "If the script does not train, use --timeout."
                )
            return False
        first_step_at = min(log.first.at for log in logs)
        # Wait for a step that ends after that time. A script that hangs instead must not pass as measured.
        if max(log.last.at for log in logs) < first_step_at + seconds:
            return False
        self._recorder.event("stop-after", None, f"The script is stopped, {seconds:g} s after its first step.")
        for task in self._tasks:
            task.node.listener = None  # each would report the loss of the others
        return True

    def _mention_silence(self, began_at: float) -> None:
        """Say once that the script is running, if it has shown no sign of that."""
        if self._has_mentioned_silence or time.monotonic() - began_at < SILENT_SECONDS:
            return
        self._has_mentioned_silence = True
        if not any(task.output and task.output.has_shown_any for task in self._tasks):
            self._recorder.say("The script is running, and has printed nothing yet.")

    def _check_timeout(self, began_at: float) -> None:
        limit = self._script.timeout_seconds
        if limit and time.monotonic() - began_at > limit:
            raise TfrigError(
                f"The script was still running after {limit:g} s, and was stopped: "
                f"{describe_tasks(self._record_snapshot('timeout'))} See its output, or raise --timeout."
            )

    def _check_progress(self, hang_watch: HangWatch) -> None:
        """Raise if the script can never go on, or if it hangs under --fail-on hang."""
        hang_watch.check()
        if self._script.on == "chief" and hang_watch.last_snapshot:
            chief_port = int(self._cluster["chief"][0].rpartition(":")[2])
            if error := explain_waiting_chief(hang_watch.last_snapshot, chief_port):
                raise TfrigError(error)
        if hang_watch.hang and self._script.fail_on_hang:
            raise TfrigError("The script made no progress, and was stopped because of --fail-on hang.")
        if hang_watch.hang and self._script.stop_after_seconds and self._recorder.profile.steps():
            raise TfrigError("The script made no progress, and was stopped before --stop-after had elapsed.")

    def _check_script(self, task: Task) -> None:
        """Raise AttemptFailed, with an explanation, if the script has failed on this task or its node is lost."""
        loss = task.node.failure()
        code = task.node.exit_code()  # read second, since the process may end between the two
        if code == 0 or not loss:
            return
        if self._script.on == "all" and task.job == "chief" and cluster_has_no_chief(self._outputs()[task.name]):
            self._tasks.remove(task)
            detail = f"The script's cluster has no chief, so the run goes on without the one on {task.name}."
            self._recorder.event("no-chief", task.name, f"{detail} Its error above does no harm.")
            return
        if code is not None and code < 0:
            code = 128 + abs(code)  # as a shell reports a signal
        self._shown.release(everything=True)
        self._recorder.result.script_exit_code = code
        if task.node.lost:
            self._report_loss(task, loss)
        snapshot = self._record_snapshot("failure")
        if has_collective_error(self._outputs()[task.name]):
            self._await_other_tracebacks()
        failure = Failure(
            script=self._script,
            node=task.name,
            reason=loss.reason,
            outputs=self._outputs(),
            snapshot=snapshot,
            has_private_files=self._directory.nodes.in_containers,
            shm_is_full=task.node.shm_is_full,
        )
        raise AttemptFailed(explain_failure(failure), task.name)

    def _await_other_tracebacks(self) -> None:
        deadline = time.monotonic() + TRACEBACK_SECONDS
        while time.monotonic() < deadline and any(task.runs_script and task.is_running for task in self._tasks):
            time.sleep(CHECK_SECONDS)

    def _check_server(self, task: Task) -> None:
        """Handle a lost server: restart the whole script if --restarts allows, and otherwise only that server.

        The script may get over the loss, as ClusterCoordinator does, so a lost server never ends the run.
        """
        if task.starting and not task.starting.done() and not task.node.lost:
            return
        if task.is_down and task.starting and task.is_running and not task.starting.exception():
            task.is_down = False
            self._recorder.event(f"{task.job}-joined", task.name, f"{task.name} is serving again.")
        if not task.is_down:
            loss = task.node.failure()
            if not loss:
                return
            task.is_down = True
            task.starting = None
            self._report_loss(task, loss)
            if self._can_restart():
                raise AttemptFailed(f"The script is stopped, since its server on {task.name} is gone.", task.name)
        self._restart_server(task)

    def _restart_server(self, task: Task) -> None:
        """Start a task's server again, if a node of that name answers."""
        for node in self._directory.alive(task.node.address.role):
            if node.address.name == task.name and self._server_restarts[task.name] < MAX_SERVER_RESTARTS:
                assert isinstance(node, AgentClient)
                if node is task.node:  # only the server failed. A node that was lost may return any number of times
                    self._server_restarts[task.name] += 1
                task.node = node
                self._launch(task)

    def _report_loss(self, task: Task, loss: NodeLoss) -> None:
        self._recorder.event(loss.event_kind(task.job), task.name, f"{task.name} was lost: {loss.reason}.")

    def _record_snapshot(self, reason: Literal["timeout", "interrupt", "failure"]) -> Snapshot:
        snapshot = take_snapshot(self._tasks, self._recorder.now())
        snapshot.reason = reason
        self._recorder.profile.add_snapshot(snapshot)
        return snapshot

    def _outputs(self) -> dict[str, str]:
        """Return the end of what the script has printed on each node."""
        return {task.name: "\n".join(task.output.last_lines.copy()) + "\n" for task in self._tasks if task.output}


def _is_forked(server: Launch) -> bool:
    """Return whether a node's agent forks this server from a process that has already imported TensorFlow."""
    has_gpu = server.gpu_slot is not None or server.all_gpus
    return not (server.python or server.environment or has_gpu)


def _sleep_until_exit(tasks: list[Task], seconds: float) -> None:
    """Sleep for `seconds`, or until the process of one of the tasks has ended."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and all(task.node.exit_code() is None for task in tasks):
        time.sleep(EXIT_POLL_SECONDS)
