"""The training loop: deal chunks to the workers, collect their staged changes and commit them.

One thread decides everything, so a checkpoint always falls between two commits. In ``async`` a change is
committed as soon as it is staged. In ``sync`` a round of chunks, one for each worker, is committed together.
"""

import math
import queue
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tfrig.common.errors import TfrigError
from tfrig.common.job import TrainSettings
from tfrig_trainer.channel import Interrupted
from tfrig_trainer.examples import Examples
from tfrig_trainer.ledger import Chunk, Ledger, auto_local_steps
from tfrig_trainer.recorder import Recorder
from tfrig_trainer.sessions import Outcome
from tfrig_trainer.store import Store
from tfrig_trainer.team import Team, Worker

#: How often the loop looks at who is alive, and adds a point to the loss curve.
TICK_SECONDS = 0.1
#: How long an interrupted sync run waits for its round, whose end is the only exact place to save.
LAST_ROUND_SECONDS = 10.0
# In async, `auto` shortens the chunks of a slow model to about this long, so long as exchange stays a small part.
CHUNK_SECONDS = 1.0
COMPUTE_PER_EXCHANGE = 20


@dataclass(eq=False)
class Attempt:
    """One worker's try at one chunk."""

    chunk: Chunk
    worker: Worker
    key: int
    dealt_at: float


class Staged(NamedTuple):
    attempt: Attempt
    outcome: Outcome
    call_seconds: float


class Loop:
    def __init__(
        self,
        settings: TrainSettings,
        examples: Examples,
        ledger: Ledger,
        store: Store,
        team: Team,
        recorder: Recorder,
    ) -> None:
        self._settings = settings
        self._sync = settings.mode == "sync"
        self._examples = examples
        self._ledger = ledger
        self._store = store
        self._team = team
        self._recorder = recorder
        self._returns: queue.SimpleQueue[tuple[Attempt, Future[Outcome], float]] = queue.SimpleQueue()
        self._running: set[Attempt] = set()
        self._staged: list[Staged] = []
        self._undealt: list[Chunk] = []  # of the sync round
        self._stop_at: float | None = None
        self._since_tick: list[Staged] = []

    def run(self, save_if_due: Callable[[bool], None], counts_correct: bool) -> None:
        """Train until the ledger is finished. ``save_if_due`` is called wherever a checkpoint may fall."""
        ticked_at = -math.inf
        while not self._ledger.finished:
            if time.monotonic() - ticked_at > TICK_SECONDS:
                ticked_at = time.monotonic()
                self._recorder.begin_phase(f"epoch {self._ledger.epoch + 1}")
                self._record_progress(counts_correct)
                self._follow_team()
            can_save, stopping = not (self._sync and self._in_round()), self._recorder.channel.stopping
            if can_save:
                save_if_due(stopping)
            if stopping:
                self._stop_at = self._stop_at or time.monotonic() + LAST_ROUND_SECONDS
                if can_save or time.monotonic() > self._stop_at:
                    raise Interrupted
            self._deal()
            self._collect()
            if self._staged and not (self._sync and (self._running or self._undealt)):
                self._commit()
        self._record_progress(counts_correct)

    def _in_round(self) -> bool:
        return bool(self._undealt or self._running or self._staged)

    def _deal(self) -> None:
        idle = [worker for worker in self._team.ready if not worker.busy and worker.member.cpus == worker.cpus]
        if self._sync:
            if idle and not self._in_round():
                self._undealt = self._ledger.take(len(idle), self._local_steps(None))
            # Turns rotate, or the first workers would get every round that is too small to go round.
            turn = self._undealt[0].epoch % len(idle) if idle and 0 < len(self._undealt) < len(idle) else 0
            for worker in (idle[turn:] + idle[:turn])[: len(self._undealt)]:
                self._send(self._undealt.pop(0), worker)
        else:
            for worker in sorted(idle, key=lambda worker: worker.idle_since):
                for chunk in self._ledger.take(1, self._local_steps(worker)):
                    self._send(chunk, worker)

    def _local_steps(self, worker: Worker | None) -> int:
        if self._settings.local_steps:
            return self._settings.local_steps
        steps = auto_local_steps(len(self._examples), self._settings.worker_batch_size, len(self._team.ready))
        if worker is None:  # in sync, nothing may depend on timing
            return steps
        if worker.step_seconds is None:
            return min(steps, 4)
        seconds = max(CHUNK_SECONDS, COMPUTE_PER_EXCHANGE * worker.exchange_seconds)
        return min(steps, math.ceil(seconds / worker.step_seconds))

    def _send(self, chunk: Chunk, worker: Worker) -> None:
        """Have a worker pull the weights, train on the chunk and stage its change."""
        seed, session = self._settings.seed, worker.session
        assert session is not None and self._recorder.total_examples
        indexes = self._examples.indexes(seed, chunk)
        chunk_seed = int(np.random.SeedSequence([seed, chunk.epoch, chunk.start]).generate_state(1)[0]) >> 2
        progress = self._recorder.done_examples / self._recorder.total_examples
        attempt = Attempt(chunk, worker, next(self._team.keys), self._recorder.now())
        worker.busy, worker.busy_since = True, attempt.dealt_at
        worker.steps = math.ceil(chunk.examples / self._settings.worker_batch_size)
        self._running.add(attempt)
        call = worker.lane.submit(lambda: session.train(attempt.key, indexes, chunk_seed, progress))
        call.add_done_callback(lambda done: self._returns.put((attempt, done, self._recorder.now())))

    def _collect(self) -> None:
        """Wait for a worker to return, and take in any others that have."""
        try:
            returns = [self._returns.get(timeout=TICK_SECONDS)]
        except queue.Empty:
            return
        returns += [self._returns.get() for _ in range(self._returns.qsize())]
        for attempt, call, returned_at in returns:
            if attempt not in self._running:
                continue  # from a worker that was given up for lost: its change is never committed
            if error := call.exception():
                self._team.fail(attempt.worker, error)
                self._take_back(attempt)
            else:
                self._running.remove(attempt)
                attempt.worker.busy, attempt.worker.call_seconds = False, returned_at - attempt.dealt_at
                self._staged.append(Staged(attempt, call.result(), returned_at - attempt.dealt_at))

    def _follow_team(self) -> None:
        self._team.update()
        for attempt in [attempt for attempt in self._running if attempt.worker not in self._team.ready]:
            self._take_back(attempt)

    def _take_back(self, attempt: Attempt) -> None:
        self._running.remove(attempt)
        if self._sync:
            self._undealt.append(attempt.chunk)
        else:
            self._ledger.give_back(attempt.chunk)

    def _commit(self) -> None:
        staged, self._staged = sorted(self._staged, key=lambda one: one.attempt.chunk), []
        if not all(math.isfinite(one.outcome.loss_sum) for one in staged):
            raise TfrigError(
                f"The loss became NaN or infinite in epoch {self._ledger.epoch + 1}, so training stopped. "
                "The last good checkpoint is kept. Lower --learning-rate."
            )
        # Averaging makes a round of one step each the same as one step on the joint batch. In async a change is
        # as stale as there are workers, and the same scale keeps that from overshooting.
        if self._sync:
            examples = sum(one.attempt.chunk.examples for one in staged)
            shares = [one.attempt.chunk.examples / examples for one in staged]
        else:
            shares = [1 / max(len(staged), len(self._team.ready))] * len(staged)
        started = self._recorder.now()
        self._store.commit([(one.attempt.key, share) for one, share in zip(staged, shares, strict=True)])
        commit_seconds = self._recorder.now() - started
        for one in staged:
            self._ledger.commit(one.attempt.chunk)
            self._account(one, commit_seconds)
        self._since_tick += staged

    def _account(self, staged: Staged, commit_seconds: float) -> None:
        worker, examples = staged.attempt.worker, staged.attempt.chunk.examples
        recorder, now = self._recorder, self._recorder.now()
        compute = min(max(staged.outcome.compute_seconds, 1e-6), staged.call_seconds)
        exchange = staged.call_seconds - compute + commit_seconds
        waiting = max(0, now - worker.idle_since - compute - exchange)
        recorder.add_work(worker.name, examples, compute, exchange, waiting)
        recorder.count_examples(worker.name, examples)
        worker.idle_since, worker.exchange_seconds = now, exchange
        worker.step_seconds = compute / math.ceil(examples / self._settings.worker_batch_size)
        self._team.succeed(worker)

    def _record_progress(self, counts_correct: bool) -> None:
        if examples := sum(one.attempt.chunk.examples for one in self._since_tick):
            loss = sum(one.outcome.loss_sum for one in self._since_tick) / examples
            accuracy = sum(one.outcome.correct for one in self._since_tick) / examples
            self._recorder.add_progress(loss, accuracy if counts_correct else None)
            self._since_tick = []
