"""The loop, the pool, the checkpoints and recovery together, under faults in any order."""

from collections import Counter
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from simulated import GONE, Quiet, SimulatedExchange, SimulatedRecorder, World
from tfrig.common.checkpoint import CallbackState, Checkpoint, Header, Position
from tfrig.common.errors import TfrigError
from tfrig.common.job import TrainSettings
from tfrig.common.result import Result
from tfrig.common.run_folder import RunFolder
from tfrig_trainer.channel import Interrupted
from tfrig_trainer.nodes.node_client import Cause, NodeLoss
from tfrig_trainer.training.checkpoints import Checkpoints
from tfrig_trainer.training.epoch_ends import EpochEnds, Verdict
from tfrig_trainer.training.ledger import Chunk, Ledger
from tfrig_trainer.training.loop import assign_round, share_of, train_with_recovery
from tfrig_trainer.training.loss_monitor import LossMonitor
from tfrig_trainer.training.outer_optimizer import OuterOptimizer

EXAMPLES, EPOCHS, BATCH = 103, 8, 5
FAULTS = ["kill", "kill", "fail", "hang", "repin", "grow", "kill ps", "stop"]
faults = st.dictionaries(st.integers(0, 400), st.tuples(st.sampled_from(FAULTS), st.integers(0, 3)), max_size=6)
modes = st.sampled_from(["sync", "async"])
seeded = settings(derandomize=True, deadline=None, max_examples=30)


class Run:
    def __init__(self, mode="sync", workers=2, faults=(), seed=0, start=None, local_steps=1):
        self.recorder = SimulatedRecorder(RunFolder(Path("/nonexistent")), Result(id="a", runtime="none"), Quiet())
        self.world = World(self.recorder, workers, faults, seed)
        settings = TrainSettings(mode=mode, epochs=EPOCHS, worker_batch_size=BATCH, local_steps=local_steps)
        self.outer = OuterOptimizer(mode == "sync", EXAMPLES, BATCH, EPOCHS, local_steps)
        fields = {"data_sha256": "", "examples": 0, "weight_count": 1, "optimizer_counts": []}
        header = Header(settings=settings, position=Position(), **fields)
        self.saved = [start or Checkpoint(header, [np.zeros((EPOCHS, EXAMPLES))], [])]
        self.sample_losses = lambda weights: [1.0]

    def train(self, ends=None):
        world, start = self.world, self.saved[0]
        try:
            with patch("tfrig.common.checkpoint.save", lambda _, saved: self.saved.append(saved)):
                ledger = Ledger(EXAMPLES, EPOCHS, BATCH, start.header.position)
                monitor = LossMonitor(self.outer, start.header.losses, self.sample_losses)
                checkpoints = Checkpoints(start, ledger, monitor, self.recorder)
                train_with_recovery(
                    world,
                    world.gathered,
                    world.open_exchange,
                    checkpoints,
                    self.recorder,
                    world.channel,
                    ends,
                )
        finally:
            self.result = self.recorder.close().result
        return self

    def events(self):
        return [(event.kind, event.node) for event in self.result.events]


def reviewing(run, review, seconds=0.01, holds=False):
    """Epoch ends whose reviews take this long on the simulated clock."""

    def later(call):
        future = Future()
        run.world.after(seconds, lambda: future.set_result(call()))
        return future

    def begin(start, epoch):
        return Verdict(CallbackState(epochs=epoch), [])

    reviewer = SimpleNamespace(begin=begin, review=review, holds_workers=holds, needs_optimizers=False)
    with patch("tfrig_trainer.training.epoch_ends.CallThread", lambda: SimpleNamespace(submit=later)):
        return EpochEnds(reviewer, run.saved[0], 0)


def assert_exact(saved):
    position = saved.header.position
    expected = np.zeros((EPOCHS, EXAMPLES))
    expected[: position.next_epoch] = 1
    for epoch, start, stop in position.ranges:
        expected[epoch, start:stop] = 0
    np.testing.assert_array_equal(saved.weights[0], expected)
    assert saved.header.examples == expected.sum()
    assert sum(saved.velocity) == saved.header.examples


@settings(seeded, max_examples=180)
@given(modes, st.integers(1, 4), faults, st.booleans(), st.sampled_from([1, 3, None]), st.integers(0, 99))
def test_every_example_counts_once_in_every_checkpoint_whatever_happens(mode, workers, faults, streams, steps, seed):
    run = Run(mode, workers, faults, seed, local_steps=steps)
    run.world.streams = streams
    try:
        run.train()
    except Interrupted:
        for saved in run.saved:
            assert_exact(saved)
        run = Run(mode, workers % 3 + 1, (), start=run.saved[-1], local_steps=steps).train()
    for saved in run.saved:
        assert_exact(saved)
    assert run.saved[-1].weights[0].all()
    trained = EXAMPLES * EPOCHS - run.saved[0].header.examples
    assert (run.result.examples or 0) == sum(node.examples or 0 for node in run.result.nodes) == trained
    assert not run.world.exchanges[-1].open, "an attempt was neither committed nor discarded"


@settings(seeded, max_examples=60)
@given(modes, faults, st.booleans(), st.sampled_from([0.01, 5]), st.integers(2, EPOCHS + 1))
def test_each_epoch_is_reviewed_once_with_its_weights_whatever_happens(mode, faults, holds, seconds, last):
    run, reviewed = Run(mode, 3, {call: f for call, f in faults.items() if f[0] != "stop"}), []

    def review(end):
        epoch, _, weights, _, logs, _ = end
        reviewed.append(epoch)
        assert weights[0][: epoch + 1].all() and not weights[0][epoch + 1 :].any() and "loss" in logs
        return Verdict(CallbackState(epochs=epoch + 1), [], stops=epoch + 1 == last)

    run.train(reviewing(run, review, seconds, holds))
    assert reviewed == list(range(min(last, EPOCHS)))
    assert_exact(run.saved[-1])
    assert run.saved[-1].header.callbacks.epochs == len(reviewed)
    assert run.result.examples == run.saved[-1].header.examples <= EXAMPLES * (last + 1)


@seeded
@given(st.integers(1, 4), faults.filter(lambda faults: all(kind != "stop" for kind, _ in faults.values())))
def test_a_sync_round_is_committed_whole_with_shares_by_examples(workers, faults):
    for exchange in Run("sync", workers, faults).train().world.exchanges:
        for attempts in exchange.commits:
            chunks, shares, *_ = zip(*(attempt.request for attempt in attempts), strict=True)
            assert [chunk.start for chunk in chunks[1:]] == [chunk.stop for chunk in chunks[:-1]]
            assert shares == pytest.approx([c.examples / (chunks[-1].stop - chunks[0].start) for c in chunks])


@seeded
@given(modes, st.dictionaries(st.integers(0, 90), st.sampled_from(["kill", "kill ps"]), max_size=3))
def test_each_lost_worker_is_one_event_whenever_it_is_lost(mode, faults):
    run = Run(mode, 3, {call: (kind, call) for call, kind in faults.items()}).train()
    lost = Counter(node.address.name for node in run.world.clients if node.lost and node.address.role == "worker")
    assert Counter(node for kind, node in run.events() if kind == "worker-lost") == lost


@pytest.mark.parametrize(("role", "kinds"), [("worker", ["worker-lost"]), ("ps", ["ps-lost", "ps-recovered"])])
def test_a_node_that_is_lost_between_its_answer_and_the_first_step_is_reported(role, kinds):
    run = Run()
    run.world.gathered[role][0].lost = GONE
    assert run.train().events() == [(kind, f"{role}-1") for kind in kinds]


@seeded
@given(modes, st.integers(60, 120))
def test_a_repinned_worker_keeps_its_optimizer(mode, call):
    run = Run(mode, 2, {call: ("repin", 1)}).train()
    ((before, after),) = run.world.exchanges[0].handovers
    assert before == after and run.events() == [("worker-joined", "worker-2")]


def test_a_repinned_worker_with_a_gpu_keeps_its_server():
    run = Run(faults={80: ("repin", 1)})
    run.world.gathered["worker"][1].uses_gpu = True
    assert run.train().events() == [] and run.world.gathered["worker"][1].cpus == [1]


def test_a_server_that_hangs_is_replaced_after_a_minute():
    run = Run(faults={80: ("hang", 0)}).train()
    assert run.events() == [("worker-lost", "worker-1"), ("worker-joined", "worker-1")]
    assert "made no progress in 60 s" in run.result.events[0].detail


@pytest.mark.parametrize(
    ("loss", "kind", "advice"),
    [
        (NodeLoss(Cause.OUT_OF_MEMORY, "it was too large"), "out-of-memory", "Raise mem_limit"),
        (NodeLoss(Cause.CALL_FAILED, "a tensor is called out of memory"), "worker-lost", "Start one again"),
    ],
)
def test_the_cause_of_a_loss_and_not_its_wording_decides_the_event_and_the_advice(loss, kind, advice):
    run = Run(workers=1)
    run.world.after(2, lambda: setattr(run.world.gathered["worker"][0], "lost", loss))
    with pytest.raises(TfrigError, match=f"No worker is left: worker-1 was lost: {loss.reason}. {advice}"):
        run.train()
    assert run.events() == [(kind, "worker-1"), ("no-workers", None)]
    assert run.recorder.seconds == pytest.approx(2 + 45, abs=1)


def test_a_ps_that_is_lost_again_and_again_ends_the_run():
    with pytest.raises(TfrigError, match="4 times with no progress between"):
        Run(faults=dict.fromkeys(range(0, 40, 5), ("kill ps", 0))).train()


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("where", ["loss", "weights"])
def test_a_late_nan_leaves_the_last_good_checkpoint(mode, where):
    run, submit = Run(mode), SimulatedExchange.submit
    run.outer = replace(run.outer, uses_global_step=False)

    def spoil(exchange, attempt):
        call = submit(exchange, attempt)
        if len(run.saved) > 3 and where == "weights":
            exchange.counts[0, 0] = np.inf
        elif len(run.saved) > 3:
            run.world.loss = lambda request: np.nan
        return call

    with patch.object(SimulatedExchange, "submit", spoil), pytest.raises(TfrigError, match="NaN or infinite"):
        run.train()
    assert len(run.saved) == 4 and run.saved[-1].header.examples > run.saved[-2].header.examples > 0
    assert_exact(run.saved[-1])


@pytest.mark.parametrize("slow_saves", [{0}, {1, 2}, range(99)])
def test_checkpoints_become_rarer_only_when_saving_is_slow_three_times_in_a_row(slow_saves):
    run, read, saved_at = Run(workers=1), SimulatedExchange.read, []

    def slowly(exchange):
        run.world.advance(3 * (len(saved_at) in slow_saves))
        saved_at.append(run.recorder.seconds)
        return read(exchange)

    with patch.object(SimulatedExchange, "read", slowly):
        run.train()
    gaps = np.diff(saved_at)
    assert [gap > 10 for gap in gaps] == ([False, False, True] if len(slow_saves) > 2 else [False] * len(gaps))


@pytest.mark.parametrize(("workers", "chunks"), [(2, 1), (3, 1), (3, 2), (8, 4)])
@pytest.mark.parametrize("wraps", [False, True])
def test_every_worker_gets_turns_at_rounds_too_small_for_all(workers, chunks, wraps):
    rounds = [assign_round([Chunk(e, i, i + 1) for i in range(chunks)], range(workers), wraps) for e in range(workers)]
    assert all(len(assigned) == chunks for assigned in rounds)
    assert {worker for assigned in rounds for worker in assigned} == set(range(workers))


def test_in_async_a_change_counts_by_the_number_of_workers():
    assert share_of(Chunk(0, 0, 7), round_examples=7, workers=4, sync=False) == 0.25


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("loss", [np.nan, 1e4])
def test_a_run_that_the_momentum_makes_diverge_goes_on_with_plain_averages_and_exact_counts(mode, loss):
    run = Run(mode)
    run.world.loss = lambda request: loss if request.scaling.outer_momentum and request.chunk.epoch else 1.0
    last = run.train().saved[-1]
    assert run.events() == [("merge-fell-back", None)]
    assert last.header.losses.backoffs == [0] and (last.weights[0] == 1).all()
    assert "is turned off" in run.result.config["merge_changes"][-1]


def rising_under_high_momentum(request):
    if request.chunk.epoch >= 3 and request.scaling.outer_momentum > 0.7:
        return 3.0
    return 4 / (1 + request.chunk.epoch + request.chunk.start / EXAMPLES)


@seeded
@given(modes, faults.map(lambda faults: {call: f for call, f in faults.items() if f[0] == "kill ps"}))
def test_a_run_whose_loss_rises_goes_back_and_on_with_less_momentum_and_exact_counts(mode, faults):
    run = Run(mode, 4, dict(list(faults.items())[:3]))
    run.world.loss = rising_under_high_momentum
    with patch("tfrig_trainer.training.loss_monitor.MIN_WINDOW_EXAMPLES", 1):
        last = run.train().saved[-1]
    assert run.events().count(("merge-fell-back", None)) == 1
    for saved in run.saved:
        assert_exact(saved)
    (position,) = last.header.losses.backoffs
    assert position < 3 * EXAMPLES and run.result.examples == last.header.examples == EXAMPLES * EPOCHS


def test_in_sync_the_place_of_a_back_off_does_not_depend_on_timing():
    def momentum_by_chunk(seed):
        run = Run("sync", 4, seed=seed)
        run.world.loss = rising_under_high_momentum
        with patch("tfrig_trainer.training.loss_monitor.MIN_WINDOW_EXAMPLES", 1):
            run.train()
        attempts = [attempt for exchange in run.world.exchanges for commit in exchange.commits for attempt in commit]
        requests = [attempt.request for attempt in attempts]
        return {request.chunk: request.scaling.outer_momentum for request in requests}  # the last try of each

    first, *others = map(momentum_by_chunk, range(6))
    assert all(other == first for other in others)


def test_a_run_that_its_last_steps_harm_redoes_them_and_reviews_those_epochs_again():
    run, reviewed = Run(), []
    run.sample_losses = lambda weights: [9.0 if weights[0].all() else 1.0]

    def review(end):
        reviewed.append(end.epoch)
        return Verdict(CallbackState(epochs=end.epoch + 1), [])

    run.train(reviewing(run, review))
    assert run.events() == [("merge-fell-back", None)] and "in the last steps" in run.result.events[0].detail
    assert reviewed == 2 * list(range(EPOCHS))
    assert_exact(run.saved[-1])


def test_the_momentum_for_each_number_of_workers_is_recorded():
    changes = Run(workers=1, faults={5: ("grow", 0), 60: ("grow", 0)}).train().result.config["merge_changes"]
    assert [text.partition(" on the averaged")[0] for text in changes] == [
        "Local SGD on 2 workers, with Nesterov momentum 0.6",
        "Local SGD on 3 workers, with Nesterov momentum 0.73",
    ]


@pytest.mark.parametrize(("workers", "events"), [(1, []), (2, [("merge-fell-back", None)])])
def test_a_run_that_diverges_without_momentum_too_is_stopped(workers, events):
    run = Run(workers=workers)
    run.world.loss = lambda request: np.nan
    with pytest.raises(TfrigError, match="NaN or infinite in epoch 1"):
        run.train()
    assert run.events() == events
