"""The training loop: deal chunks to the workers, collect their staged changes and commit them.

One thread decides everything, so a checkpoint always falls between two commits. In ``async`` a change is
committed as soon as it is staged. In ``sync`` a round of chunks, one for each worker, is committed together.
Very short chunks go many to a call, as a stretch.
"""

import math
import queue
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

from tfrig.common.errors import TfrigError
from tfrig.common.job import TrainSettings
from tfrig_trainer.channel import Interrupted
from tfrig_trainer.examples import Examples
from tfrig_trainer.graphs import Outcome
from tfrig_trainer.ledger import Chunk, Ledger, auto_local_steps
from tfrig_trainer.recorder import Recorder
from tfrig_trainer.sessions import Order, make_order
from tfrig_trainer.store import Store
from tfrig_trainer.stretches import Stretches
from tfrig_trainer.team import Team, Worker

#: How often the loop looks at who is alive, and adds a point to the loss curve.
TICK_SECONDS = 0.1
#: How long an interrupted run waits for its sync round or its stretch, whose end is the place to save.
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
        stretches: Stretches,
        recorder: Recorder,
    ) -> None:
        self._settings = settings
        self._sync = settings.mode == "sync"
        self._examples = examples
        self._ledger = ledger
        self._store = store
        self._team = team
        self._stretches = stretches
        self._recorder = recorder
        self._returns: queue.SimpleQueue[tuple[Attempt, Future[Outcome], float]] = queue.SimpleQueue()
        self._running: set[Attempt] = set()
        self._staged: list[Staged] = []
        self._undealt: list[Chunk] = []  # of the sync round
        self._stop_at: float | None = None
        self._since_tick: list[Outcome] = []

    def run(self, save_if_due: Callable[[bool], None], counts_correct: bool) -> None:
        """Train until the ledger is finished. ``save_if_due`` is called wherever a checkpoint may fall."""
        ticked_at = -math.inf
        for worker in self._team.ready:  # set-up is no part of their waiting
            worker.idle_since = self._recorder.now()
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
                    raise Interrupted
            self._limit_last_round()
            if self._stretches.usable and not self._in_round():
                self._stretch()
                continue
            self._deal()
            self._collect()
            if self._staged and not (self._sync and (self._running or self._undealt)):
                self._commit()
        self._record_progress(counts_correct)

    def _limit_last_round(self) -> None:
        if self._recorder.channel.stopping:
            self._stop_at = self._stop_at or time.monotonic() + LAST_ROUND_SECONDS
            if time.monotonic() > self._stop_at:
                raise Interrupted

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
        elif not self._stretches.usable:  # which would be waiting for the chunks that are out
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
        session, order = worker.session, self._order(chunk, self._recorder.done_examples)
        assert session is not None
        attempt = Attempt(chunk, worker, next(self._team.keys), self._recorder.now())
        worker.busy, worker.busy_since = True, attempt.dealt_at
        worker.steps = math.ceil(chunk.examples / self._settings.worker_batch_size)
        self._running.add(attempt)
        call = worker.lane.submit(lambda: session.train(attempt.key, order))
        call.add_done_callback(lambda done: self._returns.put((attempt, done, self._recorder.now())))

    def _order(self, chunk: Chunk, done_examples: int) -> Order:
        seed, total = self._settings.seed, self._recorder.total_examples
        assert total
        return make_order(self._examples.indexes(seed, chunk), chunk.seed(seed), done_examples / total)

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
        self._stretches.follow_team()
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
        self._check_finite([one.outcome for one in staged])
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
            self._account(one.attempt.worker, one.outcome, one.call_seconds + commit_seconds)

    def _stretch(self) -> None:
        """Deal, collect and commit many rounds at once."""
        workers, done = self._stretches.workers, self._recorder.done_examples
        chunks, orders, shares = [], [], []
        for _ in range(self._stretches.rounds):
            if not (taken := self._ledger.take(len(workers), self._local_steps(None))):
                break
            examples = sum(chunk.examples for chunk in taken)
            if self._sync:  # workers take turns at an empty chunk where a round is too small to go round
                empty = [Chunk(taken[0].epoch, 0, 0)] * (len(workers) - len(taken))
                turn = taken[0].epoch % (len(empty) + 1)
                taken = [*empty[:turn], *taken, *empty[turn:]]
            chunks += [chunk for chunk in taken if chunk.examples]
            orders += [self._order(chunk, done) for chunk in taken]
            shares += [chunk.examples / examples if self._sync else 1 / len(workers) for chunk in taken]
            done += examples

        def on_tick() -> None:
            self._team.update()
            self._limit_last_round()

        key, started = next(self._team.keys), self._recorder.now()
        for worker in workers:
            worker.busy, worker.busy_since, worker.steps = True, started, len(chunks) * self._local_steps(None)
        outcomes = self._stretches.train(key, orders, shares, on_tick)
        for worker in workers:
            worker.busy, worker.call_seconds = False, self._recorder.now() - started
        if outcomes is None:
            for chunk in chunks:
                self._ledger.give_back(chunk)
            return
        self._check_finite(outcomes)
        self._store.replace(key)
        for chunk in chunks:
            self._ledger.commit(chunk)
        seconds, slowest = self._recorder.now() - started, max(outcome.compute_seconds for outcome in outcomes)
        for worker, outcome in zip(workers, outcomes, strict=True):
            waited = slowest - outcome.compute_seconds if self._sync else 0
            if outcome.examples:
                self._account(worker, outcome, seconds - waited)

    def _check_finite(self, outcomes: list[Outcome]) -> None:
        if not all(math.isfinite(outcome.loss_sum) for outcome in outcomes):
            raise TfrigError(
                f"The loss became NaN or infinite in epoch {self._ledger.epoch + 1}, so training stopped. "
                "The last good checkpoint is kept. Lower --learning-rate."
            )

    def _account(self, worker: Worker, outcome: Outcome, seconds: float) -> None:
        """Record committed work, whose compute and exchange took ``seconds`` together."""
        recorder, now, examples = self._recorder, self._recorder.now(), int(outcome.examples)
        compute = min(max(outcome.compute_seconds, 1e-6), seconds)
        recorder.add_work(worker.name, examples, compute, seconds - compute, max(0, now - worker.idle_since - seconds))
        recorder.count_examples(worker.name, examples)
        worker.idle_since, worker.exchange_seconds = now, seconds - compute
        worker.step_seconds = compute / math.ceil(examples / self._settings.worker_batch_size)
        self._team.succeed(worker)
        self._since_tick.append(outcome)

    def _record_progress(self, counts_correct: bool) -> None:
        if self._since_tick:
            examples, loss, correct, _ = map(sum, zip(*self._since_tick, strict=True))
            self._recorder.add_progress(loss / examples, correct / examples if counts_correct else None)
            self._since_tick = []
