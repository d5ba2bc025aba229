"""Noticing that a script has stopped making progress, and saying so while the run goes on."""

from collections.abc import Sequence

from tfrig.common.hang import explain_hang
from tfrig.common.stacks import NEEDS_OTHERS, Snapshot
from tfrig_trainer.record.recorder import Recorder
from tfrig_trainer.scripts.positions import take_snapshot
from tfrig_trainer.scripts.task import Task
from tfrig_trainer.scripts.tracing import Tracer

#: With the 3 s that it takes to tell that a process is idle, this leaves a margin within half a minute.
HANG_SECONDS = 18.0
#: Once nothing has run for a moment, the stacks are read this often, to tell whether the script moves.
QUIET_SECONDS, LOOK_SECONDS = 1.5, 4.0


class HangWatch:
    """Progress is the use of a CPU or GPU, moved data, an op, a new line of output, or a move to another line."""

    def __init__(self, tasks: Sequence[Task], tracer: Tracer, recorder: Recorder) -> None:
        self._tasks, self._tracer, self._recorder = tasks, tracer, recorder
        self._progress_at = self._looked_at = recorder.now()
        self.last: Snapshot | None = None
        self.hang: Snapshot | None = None  # until there is progress again

    def check(self) -> None:
        now, tracer = self._recorder.now(), self._tracer
        self._progress_at = max(self._progress_at, tracer.op_seen_at, *self._signs_of_life(now))
        # Where ops have ceased and a CPU is busy, it may only be polling.
        quiet_since = tracer.op_seen_at if tracer.traced_at > tracer.op_seen_at + 1 else self._progress_at
        is_due = not self.hang and now - self._progress_at >= HANG_SECONDS
        if not is_due and (now - quiet_since < QUIET_SECONDS or now - self._looked_at < LOOK_SECONDS):
            return self._note_progress()
        snapshot, before = take_snapshot(self._tasks, now), self.last
        if before and before.seconds >= self._progress_at and _places(before) != _places(snapshot):
            self._progress_at = before.seconds
        self.last, self._looked_at = snapshot, now
        self._note_progress()
        if is_due and now - self._progress_at >= HANG_SECONDS:
            self.hang = snapshot.model_copy(update={"reason": "hang", "still_seconds": now - self._progress_at})
            self._recorder.profile.add_snapshot(self.hang)
            finding = explain_hang(self.hang)
            self._recorder.event("hang", finding.node, f"hang: {finding.evidence} {finding.advice}")
        return None

    def _note_progress(self) -> None:
        if self.hang and self._progress_at > self.hang.seconds - self.hang.still_seconds + 1:
            self.hang = None
            self._recorder.event("hang-over", None, "The script is making progress again.")

    def _signs_of_life(self, now: float) -> list[float]:
        threads = {p.node: p.threads for p in self.last.positions} if self.last else {}
        # While one copy is held in TensorFlow and no op runs, what the others print is only about their waiting.
        is_held = self._tracer.traced_at > now - LOOK_SECONDS and any(
            own[0].activity in NEEDS_OTHERS for own in threads.values() if own and self._looked_at >= self._progress_at
        )
        times = []
        for task in (task for task in self._tasks if task.is_running):
            own = threads.get(task.name)
            if not (
                own and all(stack.activity == "poll" for stack in own) and now - self._looked_at < 2 * LOOK_SECONDS
            ):
                times.append(now - task.node.idle_seconds() - 1)  # the figure is up to a second old
            if task.output and not is_held:
                times.append(now - task.output.silent_seconds())
        return times


def _places(snapshot: Snapshot) -> list[object]:
    return [
        (position.state, main and (main.frames[:-1] if main.activity == "poll" else main.frames))
        for position in snapshot.positions
        for main in [position.main]
    ]
