"""Short op traces of all a script's tasks at once, as often as can be afforded."""

import re
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

from tfrig.common.profile import MAX_TRACE_SECONDS, OpTrace
from tfrig_trainer.record.recorder import Recorder
from tfrig_trainer.scripts.task import Task

FIRST_SECONDS, MIN_SECONDS = 0.4, 0.05
#: A trace is as long as this much CPU time on one node allows, and traces take up to this share of its time.
COST_SECONDS, SHARE = 0.03, 0.008
#: A short run gets this many traces of its steps in quick succession. From then on the pauses double.
EARLY_TRACES = 4
#: Dear traces have long pauses from the first. Once these add up to this, each is as long as all before it.
EARLY_SECONDS = 10.0
#: Building a model is dear to trace and soon over. What this many such traces cost does not put off that of the steps.
SET_UP_TRACES = 2
MIN_PAUSE_SECONDS, MAX_PAUSE_SECONDS = 0.5, 30.0
#: After this long without work, the tasks are traced without a pause. That costs nothing, and shows any op that runs.
IDLE_SECONDS = 2.0
TRIES = 3
OPS_LOOKED_UP, NAME_CHARACTERS, LOOK_UPS = 10, 50_000, 20


class Plan(NamedTuple):
    trace_seconds: float = FIRST_SECONDS
    pause_seconds: float = MIN_PAUSE_SECONDS
    with_steps: int = 0
    before_steps: int = 0  # traces with ops, until one has steps
    paused_seconds: float = 0  # in all, since the first trace with steps

    def after(self, traces: Sequence[OpTrace]) -> "Plan":
        cost = max((trace.cost_seconds for trace in traces), default=0)
        if cost < 10 * COST_SECONDS and not any(trace.ops for trace in traces):
            # Nothing ran. A costly trace without ops was too large to read, and the next must be shorter.
            return self._replace(trace_seconds=FIRST_SECONDS, pause_seconds=MIN_PAUSE_SECONDS)
        seconds = self.trace_seconds * min(2, COST_SECONDS / max(cost, 1e-6))
        with_steps = self.with_steps + any(trace.steps for trace in traces)
        if not with_steps and self.before_steps < SET_UP_TRACES:
            return Plan(FIRST_SECONDS, 2 * MIN_PAUSE_SECONDS, 0, self.before_steps + 1)
        pause = min(MAX_PAUSE_SECONDS, MIN_PAUSE_SECONDS * 2 ** min(10, max(0, with_steps - EARLY_TRACES + 1)))
        seconds = min(MAX_TRACE_SECONDS, max(MIN_SECONDS, seconds))
        if self.paused_seconds >= EARLY_SECONDS:
            pause = max(pause, min(MAX_PAUSE_SECONDS, self.paused_seconds))
        pause = max(pause, cost / SHARE)
        return Plan(seconds, pause, with_steps, self.before_steps, self.paused_seconds + pause * bool(with_steps))


class Tracer:
    def __init__(self, tasks: Sequence[Task], recorder: Recorder) -> None:
        self._tasks, self._recorder = tasks, recorder
        #: On the run's clock: when an op was last seen to run, and when a trace of all tasks last ended.
        self.op_seen_at = self.traced_at = 0.0
        self._names: dict[str, str] = {f"{task.job}/{task.index}": task.name for task in tasks}
        self._looked_up: set[str] = set()
        self._look_ups = 0
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()

    def _run(self) -> None:
        plan, due_at, failures = Plan(), 0.0, 0
        while not self._stopping.wait(0.1):
            running = [task for task in self._tasks if task.is_running]
            is_idle = all(task.node.idle_seconds() > IDLE_SECONDS for task in running)
            if time.monotonic() < due_at and not is_idle:
                continue
            seconds = MAX_TRACE_SECONDS if is_idle else plan.trace_seconds
            # Asked first, since the servers cannot know of it, and would be in the script's way.
            if any(call.result().script_profiles for call in [t.node.inspect() for t in running if t.runs_script]):
                detail = "The script takes traces of its own that may reach any task, so tfrig takes no more op traces."
                return self._recorder.event("no-traces", None, detail)
            answers = [call.result() for call in [task.node.inspect(trace_seconds=seconds) for task in running]]
            problem = next(filter(None, (answer.trace_problem for answer in answers)), None)
            if (failures := (failures + 1) * bool(problem)) == TRIES:
                detail = f"Ops cannot be traced: {problem}. The run goes on without further traces."
                return self._recorder.event("no-traces", None, detail)
            traces = [answer.trace for answer in answers if answer.trace]
            self._record(traces, complete=len(traces) == len(running))
            plan = plan._replace(trace_seconds=seconds).after(traces)
            due_at = time.monotonic() + plan.pause_seconds
            if not traces:
                self._stopping.wait(MIN_PAUSE_SECONDS)
        return None

    def _record(self, traces: list[OpTrace], complete: bool) -> None:
        if complete:
            self.traced_at = self._recorder.now()
        if not any(trace.ops or trace.steps for trace in traces):
            return
        self.op_seen_at = self._recorder.now()
        self._names |= {trace.task: trace.node for trace in traces if trace.task}  # a script may rename its jobs
        for trace in traces:
            trace.transfers = [t._replace(target=self._names.get(t.target, t.target)) for t in trace.transfers]
        self._recorder.profile.add_traces(traces)
        # Eager calls without a step are a model being built. Ops without any call are a step that outlasts the trace.
        if any(trace.steps for trace in traces) or not any(trace.call_seconds for trace in traces):
            self._look_up(traces)

    def _look_up(self, traces: list[OpTrace]) -> None:
        """The lines and sizes of the ops that matter, and the variables, from the graphs that scripts hold."""
        wanted = {transfer.tensor: transfer.consumer for trace in traces for transfer in trace.transfers}
        wanted = {op.name: "" for trace in traces for op in trace.ops[:OPS_LOOKED_UP] if op.op != "_Send"} | wanted
        ops, characters = [], 0
        for name, consumer in wanted.items():
            if name not in self._looked_up and (characters := characters + len(name + consumer) + 10) < NAME_CHARACTERS:
                ops.append((name, consumer))
        if not ops or self._look_ups >= LOOK_UPS:
            return
        self._look_ups += 1
        self._looked_up |= {name for name, _ in ops}
        scripts = [task for task in self._tasks if task.runs_script and task.job != "ps"]
        weights: dict[str, dict[str, int]] = {}
        for task, call in [(task, task.node.inspect(ops=ops)) for task in scripts]:
            self._recorder.profile.add_origins(call.result().origins)
            taken: dict[str, int] = {}
            for name, device, size in call.result().variables:
                taken[name] = taken.get(name, 0) + 1  # eager variables may share a name
                label = name if taken[name] == 1 else f"{name} ({taken[name]})"
                place = re.search(r"/job:([^/]+)(?:/replica:\d+)?/task:(\d+)", device)
                holder = self._names.get(f"{place[1]}/{place[2]}", task.name) if place else task.name
                if place or device:  # a graph's variable with no device goes wherever its session puts it
                    weights.setdefault(label, {})[holder] = size
        if weights:
            self._recorder.set_weights(weights)
