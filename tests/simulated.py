"""A cluster on a simulated clock, for the loop to train on. Its weights count how often each example was committed."""

import itertools
import queue
import random
from concurrent.futures import Future

import numpy as np

from tfrig.common.job import Address, Nodes
from tfrig_trainer.channel import Channel
from tfrig_trainer.nodes.node_client import Cause, NodeClient, NodeLoss
from tfrig_trainer.recorder import Recorder
from tfrig_trainer.training.exchange import CallFailed, ChunkStats, PsLost

GONE = NodeLoss(Cause.NO_ANSWER, "its connection failed")


class Node(NodeClient):
    def __init__(self, name):
        self.address = Address(name=name, role=name.split("-")[0], host="127.0.0.1", port=0)
        self.cpus, self.hangs, self.fails, self.optimizer = [0], False, False, None

    def launch(self, launch):
        self.hangs = self.fails = False

    def is_idle(self, seconds):
        return self.hangs


class Quiet(Channel):
    def __init__(self):
        self.stopping = False
        self.answerers, self.host_events = {}, queue.SimpleQueue()

    def say(self, text):
        pass

    def live(self, live):
        pass


class SimulatedRecorder(Recorder):
    seconds = 0.0

    def now(self):
        return self.seconds


class World:
    """The nodes, and the faults that befall them. It stands in for the NodeDirectory.

    ``faults`` maps the number of a call to the exchange to (fault, victim), so faults fall between any two calls.
    """

    def __init__(self, recorder, workers, faults, seed=0):
        self.recorder, self.faults = recorder, dict(faults)
        self.chance, self.channel, self.nodes = (
            random.Random(seed),
            Quiet(),
            Nodes(trainer_name="", workers=workers, ps=1),
        )
        self.loss, self.streams = lambda request: 1.0, False
        self.clients, self.exchanges, self.later, self.calls = [], [], [], itertools.count()
        for name in ["ps-1", *(f"worker-{n + 1}" for n in range(workers))]:
            self.add(name)
        self.gathered = {role: self.alive(role) for role in ("ps", "worker")}

    def add(self, name):
        self.clients.append(Node(name))
        self.recorder.node(name, self.clients[-1].address.role)

    def alive(self, role):
        return sorted((n for n in self.clients if n.address.role == role and not n.lost), key=lambda n: n.address.name)

    def await_ps(self, before):
        if not self.alive("ps"):
            self.add("ps-1")
        return self.alive("ps")

    def open_exchange(self, ps):
        self.exchanges.append(SimulatedExchange(self, ps[0]))
        return self.exchanges[-1]

    def after(self, seconds, action):
        self.later.append((self.recorder.seconds + seconds, action))

    def advance(self, seconds, until=lambda: False):
        end = self.recorder.seconds + seconds
        assert end < 3000, "the run does not end"
        while not until() and self.later and (entry := min(self.later, key=lambda entry: entry[0]))[0] <= end:
            self.later.remove(entry)
            self.recorder.seconds = max(self.recorder.seconds, entry[0])
            entry[1]()
        if not until():
            self.recorder.seconds = end

    def disturb(self):
        fault, victim = self.faults.pop(next(self.calls), (None, 0))
        workers = self.alive("worker")
        node = workers[victim % len(workers)] if workers else Node("worker-0")
        if fault == "kill" and workers:
            node.lost = GONE
            self.after(self.chance.uniform(0.1, 8), lambda: self.add(node.address.name))
        elif fault == "kill ps":
            for ps in self.alive("ps"):
                ps.lost = GONE
        elif fault == "grow":
            self.add(f"worker-new{len(self.clients)}")
        elif fault == "repin":
            node.cpus = [node.cpus[0] + 1]
        node.hangs |= fault == "hang"
        node.fails |= fault == "fail"
        self.channel.stopping |= fault == "stop"


class SimulatedExchange:
    """An Exchange that asserts what the real one relies on.

    A worker's optimizer is a count of its calls. The velocity is a count of the examples that were committed.
    """

    def __init__(self, world, ps):
        self.world, self.ps, self.reads_in_order = world, ps, world.streams
        self.is_slow_to_seek = world.chance.random() < 0.5 if world.streams else False
        self.connected, self.open, self.staged, self.commits = set(), {}, set(), []
        self.handovers = []  # for each worker that was given a new server while healthy: its optimizer before and after

    def write(self, weights, velocity):
        self.wait([], 0.01)
        self.counts, self.committed = weights[0].copy(), int(velocity[0]) if velocity else 0

    def send_edited_variables(self):
        assert not self.open

    def connect(self, worker, optimizer):
        assert worker not in self.connected
        self.connected.add(worker)
        before, worker.optimizer = worker.optimizer, int(optimizer[0]) if optimizer else 0
        if before is not None:
            self.handovers.append((before, worker.optimizer))
        worker.launch(None)
        return self._call(worker, 0.3, lambda: None)

    def disconnect(self, worker):
        self.connected.remove(worker)
        if worker.lost or worker.hangs or worker.fails:
            worker.optimizer = None

    def submit(self, attempt):
        busy = {other.worker for other, call in self.open.items() if not call.done()}
        assert attempt.worker in self.connected - busy

        def stage():
            self.staged |= {attempt} & self.open.keys()
            if attempt in self.open and not self.ps.lost:
                attempt.worker.optimizer += 1
            examples = attempt.request.chunk.examples
            return ChunkStats(examples, examples * self.world.loss(attempt.request), None, 0.001, 0.002)

        self.open[attempt] = self._call(attempt.worker, 0.4, stage)
        return self.open[attempt]

    def wait(self, calls, seconds):
        self.world.disturb()
        self.world.advance(seconds, until=lambda: any(call.done() for call in calls))
        if self.ps.lost:
            raise PsLost(self.ps.address.name, self.ps.lost)

    def commit(self, attempts):
        self.commits.append(attempts)
        for attempt in attempts:
            self.staged.remove(attempt)
            del self.open[attempt]
            epoch, start, stop = attempt.request.chunk
            self.counts[epoch, start:stop] += 1
            self.committed += stop - start
            self.wait([], 0.001)  # so that a ps can be lost with half a commit applied

    def discard(self, attempt):
        del self.open[attempt]
        self.staged.discard(attempt)
        self.wait([], 0.001)

    def read(self):
        self.wait([], 0.001)
        return [self.counts.copy()]

    def read_velocity(self):
        self.wait([], 0.001)
        return [np.array(self.committed)]

    def read_optimizer(self, worker):
        return self._call(worker, 0.02, lambda: [np.array(worker.optimizer or 0)])

    def close(self):
        self.open.clear()
        for worker in self.connected:
            worker.optimizer = None

    def _call(self, worker, most_seconds, result):
        call, world = Future(), self.world

        def end():
            # A lost worker's call may fail, never return, or succeed all the same.
            fate = "hangs" if worker.hangs else "returns"
            if worker.lost:
                fate = world.chance.choice(["fails", "hangs", "returns"])
            if fate == "fails" or worker.fails:
                call.set_exception(CallFailed("it was reset"))
            elif fate == "returns":
                call.set_result(result())

        world.after(world.chance.uniform(0.01, most_seconds), end)
        return call
