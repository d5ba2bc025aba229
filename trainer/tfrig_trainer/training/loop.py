"""The training loop: assign chunks to the workers, collect their staged changes and commit them.

One thread decides everything, so a checkpoint always falls between two commits. In ``async`` a change is
committed as soon as it is staged. In ``sync`` a round of chunks, one for each worker, is committed together.

``train_with_recovery`` starts the loop again from a checkpoint when a ps is lost or the outer momentum does harm.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing

from tfrig.common.errors import TfrigError
from tfrig.common.job import TrainSettings
from tfrig.common.result import Role
from tfrig_trainer.channel import Channel, Interrupted
from tfrig_trainer.nodes.directory import NodeDirectory
from tfrig_trainer.nodes.node_client import Cause, NodeClient
from tfrig_trainer.recorder import Recorder
from tfrig_trainer.training.checkpoints import Checkpoints, Diverged
from tfrig_trainer.training.epoch_ends import EpochEnds
from tfrig_trainer.training.exchange import Attempt, CallFailed, ChunkRequest, ChunkStats, Exchange, PsLost
from tfrig_trainer.training.ledger import Chunk, Ledger, StreamAssigner
from tfrig_trainer.training.loss_monitor import LossRegressed
from tfrig_trainer.training.outer_optimizer import OuterOptimizer, Scaling, note_outer_optimizer
from tfrig_trainer.training.workers import WorkerPool, WorkerTimings

#: How often the loop looks at who is alive, and adds a point to the loss curve.
TICK_SECONDS = 0.1
#: How long an interrupted run waits for the end of its round, which is the place to save.
LAST_ROUND_SECONDS = 10.0
#: The run fails when a ps is lost this often with no new checkpoint in between.
MAX_RECOVERIES_WITHOUT_PROGRESS = 4
#: Within both of these limits, the workers' turns at a short round do not wrap around (see ``assign_round``). Either
#: order trains as well, but each worker has its own optimizer state, so a seeded run's weights depend on the order.
#: test_released_weights.py holds both kinds of run to their released weights.
FEW_LOCAL_STEPS = 32
SMALL_WEIGHT_BYTES = 8 << 20


def share_of(chunk: Chunk, round_examples: int, workers: int, sync: bool) -> float:
    """Return a chunk's weight in the average of the pseudo-gradients."""
    if sync:
        # Averaging by examples makes a round of one step each the same as one step on the joint batch.
        return chunk.examples / round_examples
    # A change is as stale as there are workers, and this share keeps it from overshooting.
    return 1 / workers


def assign_round(chunks: Sequence[Chunk], workers: Sequence[NodeClient], wraps: bool) -> dict[NodeClient, Chunk]:
    """Give each worker one of a round's chunks. If there are too few, the first to get one moves on with each epoch.

    With ``wraps`` it moves through all the workers, and otherwise only as far as leaves one for each chunk after it.
    """
    spare = len(workers) - len(chunks)
    positions = len(workers) if wraps and spare else spare + 1
    first = chunks[0].epoch % positions
    return dict(zip([*workers[first:], *workers[:first]], chunks, strict=False))


class Loop:
    """The training loop on one set of ps servers. ``ends`` is None in a run with no validation or callbacks."""

    def __init__(
        self,
        settings: TrainSettings,
        ledger: Ledger,
        exchange: Exchange,
        pool: WorkerPool,
        checkpoints: Checkpoints,
        recorder: Recorder,
        ends: EpochEnds | None,
    ) -> None:
        self._ends = ends
        self._sync = settings.mode == "sync"
        self._batch_size = settings.worker_batch_size
        self._ledger = ledger
        self._exchange = exchange
        self._pool = pool
        self._checkpoints = checkpoints
        self._monitor = checkpoints.monitor
        self._recorder = recorder
        self._stream: StreamAssigner | None = None
        if exchange.reads_in_order:
            self._stream = StreamAssigner(ledger, settings.worker_batch_size, exchange.is_slow_to_seek)
        weight_bytes = sum(weight.nbytes for weight in checkpoints.latest.weights)
        self._turns_wrap = (settings.local_steps or math.inf) > FEW_LOCAL_STEPS or weight_bytes > SMALL_WEIGHT_BYTES
        self._timings = WorkerTimings(settings, recorder)
        self._running: dict[Attempt, Future[ChunkStats]] = {}
        self._staged: dict[Attempt, ChunkStats] = {}
        self._retries: list[ChunkRequest] = []  # chunks of the sync round whose workers were lost

    def run(self, channel: Channel) -> None:
        """Train until the ledger is finished or a callback says so, and save.

        Raises Interrupted if the channel asks to stop. Raises PsLost, Diverged or LossRegressed for the caller to
        recover from.
        """
        ticked_at = -math.inf
        give_up_at = math.inf
        self._update_reviews()
        while not self._is_over():
            now = self._recorder.now()
            stopping = channel.stopping
            if now - ticked_at >= TICK_SECONDS:
                ticked_at = now
                self._tick()
            give_up_at = min(give_up_at, now + LAST_ROUND_SECONDS) if stopping else math.inf
            if not self._in_round():
                self._save_if_due(force=stopping)
            if stopping and (not self._in_round() or now > give_up_at):
                raise Interrupted
            self._assign()
            self._collect()
            if self._can_commit():
                self._commit()
            self._update_reviews()
        self._timings.record_curves()
        self._save_if_due(force=True)
        if self._ends and self._ends.verdict.stops:
            self._monitor.check_early_stop(self._workers)
        else:
            self._monitor.check_last_steps(self._workers, self._checkpoints.latest.weights)

    @property
    def _outer(self) -> OuterOptimizer:
        return self._monitor.outer_at(self._ledger.done)

    @property
    def _workers(self) -> int:
        """The number of workers in the run, counting any that are being connected."""
        return max(1, len(self._pool.nodes))

    @property
    def _open_epochs(self) -> float:
        return self._ends.open_epochs if self._ends else math.inf

    def _save_if_due(self, force: bool) -> None:
        verdict = self._ends.verdict if self._ends else None
        self._checkpoints.save_if_due(self._exchange, self._pool, self._ledger, verdict, force)

    def _update_reviews(self) -> None:
        if not self._ends:
            return
        is_edited = self._ends.update(self._ledger, self._exchange, self._pool.ready, self._recorder.now())
        if is_edited:  # an epoch is not reviewed again after a lost ps, so its edit must be in a checkpoint
            self._save_if_due(force=True)

    def _is_over(self) -> bool:
        if not self._ends:
            return self._ledger.finished
        if self._ends.verdict.stops:
            return not self._has_open_attempts()
        return self._ledger.finished and not self._ends.verdict.is_behind(self._ledger)

    def _has_open_attempts(self) -> bool:
        return bool(self._running or self._staged or self._retries)

    def _can_commit(self) -> bool:
        """Return whether anything is staged and, in sync, the whole round is."""
        if self._sync and (self._running or self._retries):
            return False
        return bool(self._staged)

    def _in_round(self) -> bool:
        """Return whether work is under way that the workers can only finish together."""
        return self._sync and self._has_open_attempts()

    def _tick(self) -> None:
        """Update the progress shown and the set of workers, and take back the attempts of workers that are lost."""
        self._recorder.begin_phase("validation" if self._ledger.finished else f"epoch {self._ledger.epoch + 1}")
        self._timings.record_curves()
        self._pool.update()
        ready = self._pool.ready
        self._timings.keep_only(ready)
        note_outer_optimizer(self._outer, len(self._pool.nodes), self._recorder)
        for attempt in [attempt for attempt in self._running if attempt.worker not in ready]:
            self._take_back(attempt)

    def _assign(self) -> None:
        """Give work to the idle workers, starting with the chunks of a sync round that must be retried."""
        self._pool.restart_repinned()
        ready = self._pool.ready
        idle = self._timings.longest_idle_first(self._pool.idle)
        for worker in idle[: len(self._retries)]:
            self._submit(Attempt(worker, self._retries.pop(0)))
        if not idle or self._in_round():
            return
        if self._sync:
            self._assign_to(ready, self._outer.local_steps(len(ready)))
        else:
            for worker in idle:
                self._assign_to([worker], self._timings.async_steps(worker, self._outer, len(ready)))

    def _assign_to(self, free: Sequence[NodeClient], steps: int) -> None:
        """Start a chunk of at most ``steps`` batches on each of these workers, as far as examples are waiting."""
        ready = self._pool.ready
        done = self._ledger.done
        if self._stream:
            chunks = self._stream.take(free, ready, steps, self._open_epochs)
        else:
            taken = self._ledger.take(len(free), steps, self._open_epochs)
            chunks = assign_round(taken, free, self._turns_wrap) if taken else {}
        if not chunks:
            return
        examples = sum(chunk.examples for chunk in chunks.values())
        scaling = self._scaling(done, examples)
        for worker, chunk in chunks.items():
            share = share_of(chunk, examples, len(ready), self._sync)
            self._submit(Attempt(worker, ChunkRequest(chunk, share, done / self._ledger.total, scaling)))

    def _scaling(self, done: int, examples: int) -> Scaling:
        """Return the settings for the ``examples`` that were just taken, with ``done`` in the weights before them."""
        middle = self._ledger.assigned - examples / 2
        scaling = self._monitor.outer_at(done).scaling(done, middle, len(self._pool.ready))
        if self._ends:
            return scaling._replace(rate_scale=self._ends.rate_scale(self._ledger.epoch))
        return scaling

    def _submit(self, attempt: Attempt) -> None:
        self._pool.begin_call(attempt.worker, self._steps_in(attempt))
        self._running[attempt] = self._exchange.submit(attempt)

    def _collect(self) -> None:
        """Wait up to a tick for a call to end. Note those that have staged a change, and take back the failed."""
        reviews = self._ends.pending if self._ends else []
        self._exchange.wait([*self._running.values(), *reviews], TICK_SECONDS)
        finished = {attempt: call for attempt, call in self._running.items() if call.done()}
        for attempt, call in finished.items():
            try:
                self._staged[attempt] = call.result()
            except CallFailed as failure:
                self._pool.fail(attempt.worker, failure)
                self._take_back(attempt)
            else:
                del self._running[attempt]
                self._pool.end_call(attempt.worker)

    def _take_back(self, attempt: Attempt) -> None:
        """Discard an attempt, so that its change is never committed, and have its chunk trained on again."""
        del self._running[attempt]
        self._pool.end_call(attempt.worker)
        self._exchange.discard(attempt)
        if self._sync:
            self._retries.append(attempt.request)  # the rest of the round waits for it, with its share unchanged
        else:
            self._ledger.give_back(attempt.request.chunk)

    def _commit(self) -> None:
        """Apply all staged changes to the weights, and record them. Raises Diverged, before that, on a bad loss."""
        # In the order of the data, so that rounding does not depend on which worker was the quickest.
        attempts = sorted(self._staged, key=lambda attempt: attempt.request.chunk)
        all_stats = [self._staged.pop(attempt) for attempt in attempts]
        examples = sum(stats.examples for stats in all_stats)
        loss = sum(stats.loss_sum or 0 for stats in all_stats) / examples
        has_blown_up = self._monitor.has_blown_up(loss) and self._monitor.can_back_off(self._workers)
        if has_blown_up or not math.isfinite(loss):
            raise Diverged(self._ledger)
        started = self._recorder.now()
        self._exchange.commit(attempts)
        commit_seconds = self._recorder.now() - started
        ledger = self._ledger
        steps = map(self._steps_in, attempts)
        ledger.steps += max(steps) if self._sync else sum(steps)  # a round counts as its longest chunk
        for attempt, stats in zip(attempts, all_stats, strict=True):
            ledger.commit(attempt.request.chunk)
            ledger.credit(attempt.worker.address.name, stats.examples)
            self._pool.succeed(attempt.worker)
            self._timings.account(attempt.worker, stats, commit_seconds)
        if self._ends:
            self._ends.count(attempts[0].request.chunk.epoch, all_stats)
        self._recorder.set_examples(ledger.done, ledger.total, ledger.by_worker, ledger.steps)
        if all_stats[0].loss_sum is not None:
            self._monitor.add(loss, examples, ledger.done, self._workers)
            self._monitor.watch_cool_down(ledger.done, self._workers, self._exchange.read)

    def _steps_in(self, attempt: Attempt) -> int:
        return math.ceil(attempt.request.chunk.examples / self._batch_size)


def train_with_recovery(
    directory: NodeDirectory,
    gathered: Mapping[Role, list[NodeClient]],
    open_exchange: Callable[[list[NodeClient]], Exchange],
    checkpoints: Checkpoints,
    recorder: Recorder,
    channel: Channel,
    ends: EpochEnds | None = None,
) -> None:
    """Run the loop to its end, from a checkpoint again whenever a ps is lost or the outer momentum does harm.

    ``gathered`` are the nodes that answered at the start. Any of them that is gone by now is reported as lost.
    """
    ps = gathered["ps"][: directory.nodes.ps]
    workers = gathered["worker"]
    ledger = checkpoints.restore()
    lost_at = []  # for each loss of a ps, the examples in the latest checkpoint
    unrecovered: PsLost | None = None
    redone = 0
    while True:
        start = checkpoints.latest
        with closing(open_exchange(ps)) as exchange:
            pool = WorkerPool(directory, exchange, ledger, recorder, workers)
            try:
                exchange.write(start.weights, start.velocity)
                pool.start(start.optimizers, channel.check_stop)
                if unrecovered:
                    detail = f"The weights are restored from the last checkpoint; {redone:,} examples are redone."
                    recorder.event("ps-recovered", unrecovered.node, detail)
                    unrecovered = None
                    redone = 0
                recorder.begin_training()
                Loop(start.header.settings, ledger, exchange, pool, checkpoints, recorder, ends).run(channel)
                recorder.end_training()
                return
            except PsLost as lost:
                unrecovered = lost
                recorder.event(lost.loss.event_kind("ps"), lost.node, f"{lost}.")
                redone += ledger.done - checkpoints.latest.header.examples
                lost_at.append(checkpoints.latest.header.examples)
            except LossRegressed as harm:
                _go_back(str(harm), ledger, checkpoints, recorder, ends)
            except Diverged:
                if not checkpoints.monitor.can_back_off(max(1, len(pool.nodes))):
                    raise
                _go_back("The loss or the weights blew up", ledger, checkpoints, recorder, ends)
        before = ledger
        ledger = checkpoints.restore()
        for name in before.by_worker:  # one that joined since the checkpoint is back at 0
            ledger.credit(name, 0)
        recorder.set_examples(ledger.done, ledger.total, ledger.by_worker, ledger.steps)
        if unrecovered and lost_at.count(ledger.done) >= MAX_RECOVERIES_WITHOUT_PROGRESS:
            raise _too_many_losses(unrecovered)
        recorder.begin_phase("recovery")
        ps = directory.await_ps(ps)
        workers = pool.nodes


def _too_many_losses(last: PsLost) -> TfrigError:
    advice = "See the logs in the run's folder."
    if last.loss.cause is Cause.OUT_OF_MEMORY:
        advice = "Raise mem_limit for ps, or use more with --ps."
    return TfrigError(f"{last}. That was {MAX_RECOVERIES_WITHOUT_PROGRESS} times with no progress between. {advice}")


def _go_back(seen: str, ledger: Ledger, checkpoints: Checkpoints, recorder: Recorder, ends: EpochEnds | None) -> None:
    """Lower the outer momentum, and make a checkpoint from before the harm the one to go on from."""
    checkpoints.go_back()
    start = checkpoints.latest
    detail = (
        f"{seen}, perhaps through the momentum of --merge auto. Training restarts from an earlier checkpoint with "
        f"less momentum; {ledger.done - start.header.examples:,} examples are redone."
    )
    recorder.event("merge-fell-back", None, detail)
    if ends:
        ends.go_back(start, checkpoints.restore().epoch)
        recorder.drop_validation_after(start.header.examples)
