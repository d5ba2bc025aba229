"""When to train in stretches (stretch_graph.py), and keeping a session for the workers that there are now.

Stretches only add speed. Whenever there is no session for them, or one has failed, the loop makes single calls,
and those find out which node or what in the model is at fault.
"""

import math
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress

from tfrig.common.job import TrainSettings
from tfrig_trainer.graphs import Outcome
from tfrig_trainer.lane import in_background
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
#: One hung server holds up a whole stretch. It is given up after this long, and five times what was expected.
STALL_SECONDS = 8.0
OPEN_SECONDS = 120.0
#: Workers tend to come and go in groups, and each new graph costs the trainer a second or so.
SETTLE_SECONDS = 1.0


class Stretches:
    def __init__(self, settings: TrainSettings, step: Step, store: Store, team: Team) -> None:
        self._sync = settings.mode == "sync"
        self._steps = settings.local_steps or 0
        weight_bytes = sum(sum(sizes) for sizes in store.names.layout.placement())
        self._wanted = 0 < self._steps <= MAX_LOCAL_STEPS and weight_bytes <= MAX_WEIGHT_BYTES
        self._step, self._store, self._team = step, store, team
        self._session: StretchSession | None = None
        self._opening: Future[StretchSession] | None = None
        self._open_at = math.inf
        self._give_up_at = math.inf
        self._opening_key = 0
        self._names: list[str] = []  # of the graphs that may have left variables on the nodes
        self._expected_seconds = 0.0
        self.workers: list[Worker] = []
        #: How many chunks the next stretch should have for each worker.
        self.rounds = 1

    def start(self, check_stop: Callable[[], None]) -> None:
        """Have the first session ready beforehand, so that in sync the arithmetic never depends on timing."""
        self.follow_team(settle_seconds=0)
        while self._opening:
            wait([self._opening], timeout=0.1)
            check_stop()
            self._team.update()
            self.follow_team(settle_seconds=0)

    @property
    def usable(self) -> bool:
        if not self._session or self.workers != self._team.ready:
            return False
        return self._sync or min(worker.step_seconds or 0 for worker in self.workers) * self._steps < SLOW_CHUNK_SECONDS

    def follow_team(self, settle_seconds: float = SETTLE_SECONDS) -> None:
        if self._wanted and self.workers != self._team.ready:
            self.close(clear=False)
            self.workers = list(self._team.ready)
            on_cpus = self.workers and all(worker.gpu_slot is None for worker in self.workers)
            self._open_at = time.monotonic() + settle_seconds if on_cpus else math.inf
        if time.monotonic() >= self._open_at:
            self._open()
        if self._opening and self._opening.done():
            self._finish_opening(self._opening)
        elif self._opening and time.monotonic() > self._give_up_at:
            self._fail(f"it was not ready within {OPEN_SECONDS:.0f} s")

    def train(
        self, key: int, orders: Sequence[Order], shares: Sequence[float], on_tick: Callable[[], None]
    ) -> list[Outcome] | None:
        """Each worker's outcome, with the new weights staged under ``key``. None if the stretch was lost."""
        session, started = self._session, time.monotonic()
        assert session is not None
        call = in_background(lambda: session.train(key, orders, shares))
        limit_seconds = max(STALL_SECONDS, 5 * self._expected_seconds)
        while not wait([call], timeout=0.1).done:
            on_tick()
            if not set(self.workers) <= set(self._team.ready):
                self._fail("a worker was lost")
                return None
            if time.monotonic() - started > limit_seconds:
                self._fail(f"it did not end within {limit_seconds:.0f} s")
                return None
        if error := call.exception():
            self._fail(str(error))
            return None
        self._expected_seconds = seconds = time.monotonic() - started
        self.rounds = max(1, min(8 * self.rounds, int(self.rounds * STRETCH_SECONDS / seconds)))
        return call.result()

    def close(self, clear: bool = True) -> Future[None]:
        """Clearing needs every node to answer. Without it, the next session clears up."""
        session, opening, self._session, self._opening = self._session, self._opening, None, None

        def close() -> None:
            with suppress(Exception):  # with a lost worker, this blocks and then raises
                if closing := session or (opening and opening.result(OPEN_SECONDS)):
                    closing.close(clear)

        return in_background(close)

    def _open(self) -> None:
        store, addresses = self._store, [worker.member.address for worker in self.workers]
        older, name, key = list(self._names), f"stretch_{uuid.uuid4().hex}", next(self._team.keys)

        def open_session() -> StretchSession:
            graph = StretchGraph(store.names, self._step, len(addresses), self._sync, name, older)
            return StretchSession(store.master, graph, store.addresses, addresses, key)

        self._names.append(name)
        self._opening, self._opening_key = in_background(open_session), key
        self._open_at, self._give_up_at = math.inf, time.monotonic() + OPEN_SECONDS

    def _finish_opening(self, opening: Future[StretchSession]) -> None:
        if error := opening.exception():
            self._fail(str(error))
            return
        self._session, self._opening, self._names = opening.result(), None, self._names[-1:]
        self._store.discard(self._opening_key)
        # Each worker's last call took a step at least.
        self.rounds, self._expected_seconds = 1, self._steps * max(worker.call_seconds for worker in self.workers)
        print(f"Stretches are ready for {len(self.workers)} workers.", flush=True)

    def _fail(self, reason: str) -> None:
        print(f"A stretch failed, so each chunk gets a call of its own until the workers change: {reason}", flush=True)
        self.close(clear=False)
