"""The weights on the ps tasks. No call here outlasts the loss of one."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import TypeVar

from tfrig.common.checkpoint import Arrays
from tfrig.common.errors import TfrigError
from tfrig_trainer.graphs import Names
from tfrig_trainer.lane import Lane
from tfrig_trainer.layout import Layout
from tfrig_trainer.member import POLL_SECONDS, Member
from tfrig_trainer.sessions import CONNECTION_ERRORS, Master, StoreSession

T = TypeVar("T")
#: A ps whose heartbeat goes on while a call to it takes this long counts as lost all the same.
CALL_SECONDS = 300.0


class PsLost(Exception):
    """The weights on the ps tasks can no longer be trusted. A call that failed may yet have been applied."""

    def __init__(self, node: str | None, reason: str) -> None:
        super().__init__(f"{node or 'A ps'} was lost: {reason}")
        self.node = node
        self.reason = reason


class Store:
    def __init__(self, master: Master, members: list[Member], layout: Layout) -> None:
        """With no ps, the trainer's own server holds the weights."""
        self.master = master
        self.names = Names(layout, on_trainer=not members)
        self.addresses = [member.address for member in members]
        self._members = members
        self._lane = Lane()
        self._session: StoreSession

    def write(self, weights: Arrays) -> None:
        self._session = self._call(lambda: StoreSession(self.master, self.names, self.addresses, weights))

    def commit(self, shares_by_key: Sequence[tuple[int, float]]) -> None:
        self._call(lambda: self._session.commit(shares_by_key))

    def replace(self, key: int) -> None:
        self._call(lambda: self._session.replace(key))

    def discard(self, key: int) -> None:
        self._call(lambda: self._session.discard(key))

    def read(self) -> Arrays:
        return self._call(self._session.read)

    def close(self) -> Future[None]:
        closed = self._lane.submit(lambda: self._session.close())
        self._lane.close()
        return closed

    def check(self) -> None:
        for member in self._members:
            if reason := member.failure():
                raise PsLost(member.address.name, reason)

    def await_result(self, future: Future[T]) -> T:
        deadline = time.monotonic() + CALL_SECONDS
        while not wait([future], timeout=0.1).done:
            self.check()
            if time.monotonic() > deadline:
                raise PsLost(None, f"a call to it took more than {CALL_SECONDS:.0f} s")
        try:
            return future.result()
        except (*CONNECTION_ERRORS, TfrigError) as error:
            time.sleep(2 * POLL_SECONDS)  # until the heartbeats can say which ps it was, and why
            self.check()
            raise PsLost(None, str(error).strip().partition("\n")[0]) from error

    def _call(self, call: Callable[[], T]) -> T:
        return self.await_result(self._lane.submit(call))
