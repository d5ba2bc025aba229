"""When to take a checkpoint, and going back to the latest."""

import time
from concurrent.futures import Future

from tfrig.common import checkpoint
from tfrig.common.checkpoint import Arrays, Checkpoint
from tfrig_trainer.ledger import Ledger
from tfrig_trainer.recorder import Recorder
from tfrig_trainer.store import Store
from tfrig_trainer.team import Team, Worker

MIN_PERIOD_SECONDS = 5.0
#: A large model is saved less often, so that saving takes at most this share of the run.
MAX_SHARE = 0.02
#: How long an interrupted run waits for the optimizer state of workers that are in the middle of a chunk.
BUSY_WORKER_SECONDS = 2.0
#: How long a checkpoint that is due waits for them.
LATE_WORKER_SECONDS = 30.0
#: How long it waits for idle ones, whose server may hang: this, and a second for each MiB of weights that each has.
IDLE_WORKER_SECONDS = 10.0


class Saver:
    def __init__(self, start: Checkpoint, recorder: Recorder) -> None:
        #: Kept in memory as well, so that a lost ps can be restored even when the disk is full.
        self.latest = start
        self._recorder = recorder
        self._counts: dict[str, int] = {}
        self._due_at: float | None = None
        self._reads: dict[Worker, Future[Arrays]] = {}
        self._failing = False
        self._write()

    def save_if_due(self, store: Store, team: Team, ledger: Ledger, force: bool) -> None:
        started, recorder = time.monotonic(), self._recorder
        self._due_at = self._due_at or started + MIN_PERIOD_SECONDS
        if (started < self._due_at and not force) or recorder.done_examples == self.latest.header.examples:
            return
        self._reads = self._reads or team.request_optimizers()
        # Idle workers answer at once, which makes the checkpoint exact. Busy ones, in async, hold nothing up.
        busy = any(worker.busy for worker in team.ready)
        awaited = any(not read.done() and worker in team.ready for worker, read in self._reads.items())
        if busy and awaited and not force and started < self._due_at + LATE_WORKER_SECONDS:
            return
        with recorder.phase("checkpoint"):
            reads, self._reads = self._reads, {}
            mib = len(reads) * sum(weight.nbytes for weight in self.latest.weights) / (1 << 20)
            optimizers = team.collect_optimizers(reads, BUSY_WORKER_SECONDS if busy else IDLE_WORKER_SECONDS + mib)
            weights = store.read()
            update = {
                "position": ledger.position(),
                "examples": recorder.done_examples,
                "optimizer_counts": [len(state) for state in optimizers],
            }
            self.latest = Checkpoint(self.latest.header.model_copy(update=update), weights, optimizers)
            self._counts = recorder.examples_by_node()
            self._write()
        self._due_at = time.monotonic() + max(MIN_PERIOD_SECONDS, (time.monotonic() - started) / MAX_SHARE)

    def roll_back(self) -> int:
        """Uncount the examples trained since the latest checkpoint, and return how many they were."""
        self._reads = {}
        lost = self._recorder.done_examples - self.latest.header.examples
        for name, examples in self._recorder.examples_by_node().items():
            self._recorder.count_examples(name, self._counts.get(name, 0) - examples)
        return lost

    def _write(self) -> None:
        try:
            checkpoint.save(self._recorder.folder.checkpoints, self.latest)
            self._failing = False
        except OSError as error:
            if not self._failing:
                detail = (
                    f"A checkpoint could not be written: {error.strerror}. Earlier ones are intact and training "
                    "goes on. Free some space for the run's folder."
                )
                self._recorder.event("checkpoint-failed", None, detail)
            self._failing = True
