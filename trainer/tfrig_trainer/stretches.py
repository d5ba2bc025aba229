"""When to train in stretches (stretch_graph.py), and keeping a session for the workers that there are now.

Stretches only add speed. Whenever there is no session for them, or one has failed, the loop makes single calls,
and those find out which node or what in the model is at fault.
"""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress

from tfrig.common.job import TrainSettings
from tfrig_trainer.graphs import Outcome
from tfrig_trainer.lane import Lane, in_background
from tfrig_trainer.sessions import Order, StretchSession
from tfrig_trainer.step import Step
from tfrig_trainer.store import Store
from tfrig_trainer.stretch_graph import StretchGraph
from tfrig_trainer.team import Team, Worker

# With longer chunks or larger weights, a call's own cost of a few milliseconds is lost in the rest.
MAX_LOCAL_STEPS = 32
MAX_WEIGHT_BYTES = 8 << 20
#: In async, workers would lose more by waiting for each other at a stretch's end than the calls cost.
SLOW_CHUNK_SECONDS = 0.05
#: Checkpoints, Ctrl-C and new workers wait for the end of a stretch, and a lost worker takes one with it.
STRETCH_SECONDS = 0.5


class Stretches:
    def __init__(self, settings: TrainSettings, step: Step, store: Store, team: Team) -> None:
        self._sync = settings.mode == "sync"
        self._steps = settings.local_steps or 0
        weight_bytes = sum(sum(sizes) for sizes in store.names.layout.placement())
        self._wanted = 0 < self._steps <= MAX_LOCAL_STEPS and weight_bytes <= MAX_WEIGHT_BYTES
        self._step, self._store, self._team = step, store, team
        self._lane = Lane()
        self._session: StretchSession | None = None
        self._warm_up: Future[object] | None = None
        self._warm_up_key = 0
        self.workers: list[Worker] = []
        #: How many chunks the next stretch should have for each worker.
        self.rounds = 1

    def start(self, check_stop: Callable[[], None]) -> None:
        """Have the first session ready beforehand, so that in sync the arithmetic never depends on timing."""
        self.follow_team()
        while self._warm_up and not wait([self._warm_up], timeout=0.1).done:
            check_stop()
            self._team.update()
            self.follow_team()
        self.follow_team()

    @property
    def usable(self) -> bool:
        if not self._session or self._warm_up or self.workers != self._team.ready:
            return False
        return self._sync or min(worker.step_seconds or 0 for worker in self.workers) * self._steps < SLOW_CHUNK_SECONDS

    def follow_team(self) -> None:
        if self._wanted and self.workers != self._team.ready:
            self.close()
            self.workers = list(self._team.ready)
            if self.workers and all(worker.gpu_slot is None for worker in self.workers):
                self._open()
        if self._warm_up and self._warm_up.done():
            warm_up, self._warm_up = self._warm_up, None
            if self._succeeded(warm_up):
                self._store.discard(self._warm_up_key)
                print(f"Stretches are ready for {len(self.workers)} workers.", flush=True)

    def train(
        self, key: int, orders: Sequence[Order], shares: Sequence[float], on_tick: Callable[[], None]
    ) -> list[Outcome] | None:
        """Each worker's outcome, with the new weights staged under ``key``. None if the stretch was lost."""
        session, started = self._session, time.monotonic()
        assert session is not None
        call = self._lane.submit(lambda: session.train(key, orders, shares))
        while not wait([call], timeout=0.1).done:
            on_tick()
            if not set(self.workers) <= set(self._team.ready):
                self.close()
                return None
        if not self._succeeded(call):
            return None
        self.rounds = max(1, min(8 * self.rounds, int(self.rounds * STRETCH_SECONDS / (time.monotonic() - started))))
        return call.result()

    def close(self) -> Future[None]:
        session, self._session, self._warm_up = self._session, None, None
        intact = set(self.workers) <= set(self._team.ready)
        self._lane.close()
        self._lane = Lane()

        def close() -> None:
            with suppress(Exception):  # with a lost worker, this blocks and then raises
                if session:
                    session.close(clear=intact)

        return in_background(close)

    def _open(self) -> None:
        store, addresses = self._store, [worker.member.address for worker in self.workers]
        graph = StretchGraph(store.names, self._step, len(addresses), self._sync)
        session = self._session = StretchSession(store.master, graph, store.addresses, addresses)
        key = self._warm_up_key = next(self._team.keys)
        self._warm_up = self._lane.submit(lambda: session.train(key, [], []))

    def _succeeded(self, call: Future[object] | Future[list[Outcome]]) -> bool:
        if error := call.exception():
            print(
                f"A stretch failed, so each chunk gets a call of its own until the workers change: {error}", flush=True
            )
            self.close()
        return error is None
