"""Seeded runs with random faults and resizes. It prints the figures of docs/reference/reliability.md: `make soak`."""

import itertools
import random
import statistics
import time
from collections import defaultdict

import numpy as np
import pytest

from counting import COUNTING, assert_exact, finish
from rig import ENDLESS, SCRIPTS, await_event, await_work, events
from tfrig.common import checkpoint

RUNS = 20
#: Enough that a run outlasts its fault, even where one worker goes on meanwhile. A new worker takes the longest.
EPOCHS, EPOCHS_TO_GROW = 45, 70
#: A run of 15 s can take ten minutes on a machine that other clusters overload.
HANG_SECONDS = 1800
FAULTS = ["kill", "pause", "disconnect", "kill ps", "grow", "shrink"]
#: Each kind of fault with each other, and with itself. Of two resizes, only the later would count.
PAIRS = [pair for pair in itertools.combinations_with_replacement(FAULTS, 2) if not set(pair) <= {"grow", "shrink"}]
EACH_FAULT_ONCE = [("kill", "shrink"), ("pause", "kill ps"), ("disconnect", "grow")]


@pytest.fixture(scope="module")
def numbered_digits(tmp_path_factory, mnist):
    """MNIST, with each digit's number written into three pixels of a corner that is always blank."""
    x, numbers = mnist.x_train.reshape(-1, 784).copy(), np.arange(len(mnist.x_train))
    x[:, 0], x[:, 1], x[:, 2] = numbers % 256, numbers // 256, 0
    path = tmp_path_factory.mktemp("soak") / "digits.npz"
    np.savez(path, x_train=x, y_train=mnist.y_train, x_test=mnist.x_test.reshape(-1, 784), y_test=mnist.y_test)
    return path


def disturb(rig, cluster, run, fault, choose):
    """Apply a fault, and return the seconds until the run had dealt with it."""
    workers = run.wait_until_busy()
    victim = choose(workers)
    survivor = next(name for name in workers if name != victim)
    started = time.monotonic()
    if fault == "kill ps":
        ps = choose(rig.containers("ps")).name
        cluster.fault("kill", ps)
        await_event(run, "ps-recovered", ps)
    elif fault == "grow":
        cluster.up(workers=3)
        await_work(run, next(c.name for c in rig.containers("worker") if c.name not in workers))
    elif fault == "shrink":
        cluster.up(workers=1)
        await_event(run, "worker-lost", workers[1])
        await_work(run, workers[0])
    else:
        cluster.fault(fault, victim)
        await_event(run, "worker-lost", victim)
        await_work(run, survivor)
    seconds = time.monotonic() - started
    if fault in ("pause", "disconnect"):
        cluster.fault("clear", victim)
    return seconds


@pytest.mark.measurement
def test_every_disturbed_run_finishes_with_exact_counts_and_the_fault_free_accuracy(docker_rig, numbered_digits, mnist):
    def start(cluster, mode, grows):
        epochs = (EPOCHS_TO_GROW if grows else EPOCHS) * 60_000 // len(mnist.x_train)
        return cluster.train(model=SCRIPTS / "counting_mlp.py", data=numbered_digits, mode=mode, epochs=epochs)

    fault_free = {grows: start(docker_rig.cluster(), "sync", grows).wait().test_accuracy for grows in (False, True)}
    seconds, gaps = defaultdict(list), []
    for seed in range(RUNS):
        chance = random.Random(seed)
        fault, mode = FAULTS[seed % len(FAULTS)], chance.choice(["sync", "async"])
        cluster = docker_rig.cluster(ps=1 + (seed >= RUNS // 2))
        with start(cluster, mode, fault == "grow") as run:
            run.wait_until_busy()
            time.sleep(chance.uniform(0, 1))  # so that the fault falls anywhere in a chunk
            seconds[fault].append(disturb(docker_rig, cluster, run, fault, chance.choice))
            result = run.wait(HANG_SECONDS)
        print(f"seed {seed}: {mode}, {fault} dealt with in {seconds[fault][-1]:.1f} s, {result.test_accuracy}")
        assert result.status == "finished", result.error
        seen = checkpoint.load_newest(run.folder / "checkpoints", pytest.fail).weights[0][: len(mnist.x_train)]
        assert set(seen.tolist()) == {result.config["epochs"]}
        gaps.append(result.test_accuracy - fault_free[fault == "grow"])
    for fault, times in seconds.items():
        print(f"{fault}: {len(times)} runs, median {statistics.median(times):.1f} s, longest {max(times):.1f} s")
    print(f"accuracy against {fault_free} without faults: {100 * min(gaps):+.2f} to {100 * max(gaps):+.2f} points")
    assert max(map(abs, gaps)) <= (0.005 if mnist.name == "mnist" else 0.02)  # the sample has 1,000 test digits


def pair_case(seed):
    mark = pytest.mark.long if PAIRS[seed] in EACH_FAULT_ONCE else pytest.mark.measurement
    return pytest.param(seed, id=" and ".join(PAIRS[seed]), marks=mark)


@pytest.mark.parametrize("seed", [pair_case(seed) for seed in range(len(PAIRS))])
def test_faults_that_overlap_in_short_chunks_leave_exact_counts(docker_rig, numbered, seed):
    chance = random.Random(seed)
    mode, local_steps = ("sync", "async")[seed % 2], (1, 2, 4)[seed % 3]
    cluster = docker_rig.cluster(workers=2, ps=2)
    with cluster.train(model=COUNTING, data=numbered, mode=mode, local_steps=local_steps, epochs=ENDLESS) as run:
        workers, ps_tasks = run.wait_until_busy(), sorted(docker_rig.node_names("ps"))
        # A shrink removes the second worker, so a fault beside it falls on the first, and leaves none.
        victims, lost_ps, cleared = iter(workers), iter(chance.sample(ps_tasks, 2)), []
        for fault in chance.sample(PAIRS[seed], 2):
            # The second comes before the first is noticed, or during the recovery from it.
            time.sleep(chance.uniform(0, 4))
            if fault == "kill ps":
                cluster.fault("kill", next(lost_ps))
            elif fault in ("grow", "shrink"):
                cluster.up(workers=3 if fault == "grow" else 1)
            else:
                cleared.append(next(victims))
                cluster.fault(fault, cleared[-1])
        time.sleep(chance.uniform(0, 8))
        for name in cleared:
            cluster.fault("clear", name)
        for _ in range(2):  # the first work that is seen may be from before the faults
            for name in docker_rig.node_names("worker"):
                await_work(run, name)
    result = run.wait()
    print(f"{mode}, {local_steps} local steps: {[kind for kind, _ in events(result)]}")
    assert result.status == "interrupted", result.error
    assert assert_exact(run.folder).header.examples == result.examples
    finish(docker_rig, run.folder, workers=2, ps=2)
