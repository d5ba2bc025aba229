"""A node as the trainer holds it, from taking its lease until it is lost. One that returns is a new member."""

import http.client
import math
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from http import HTTPStatus
from typing import Protocol

from tfrig.common.errors import TfrigError
from tfrig.common.job import Address
from tfrig.common.protocol import (
    AGENT_PORT_OFFSET,
    HEARTBEAT_TIMEOUT_SECONDS,
    SERVER_START_SECONDS,
    Launch,
    Report,
    Request,
)
from tfrig_trainer.recorder import Recorder

POLL_SECONDS = 0.5


class Unreachable(TfrigError):
    """A node did not answer, or could not do what was asked."""


class Leased(TfrigError):
    """A node belongs to another run."""


class Member(Protocol):
    address: Address

    @property
    def cpus(self) -> list[int] | None: ...

    @property
    def lost(self) -> str | None:
        """Why the node no longer counts, if so."""

    def launch(self, launch: Launch) -> None: ...

    def failure(self) -> str | None:
        """Why the node or its server is gone, if so."""

    def release(self) -> None: ...


def ask(connection: http.client.HTTPConnection, path: str, request: Request | None) -> Report:
    """One request to an agent. This is http.client because requests takes five times the CPU, and obeys proxies."""
    try:
        body = request.model_dump_json().encode() if request else None
        connection.request("POST" if request else "GET", path, body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        text = response.read().decode()
        if response.status == HTTPStatus.OK:
            return Report.model_validate_json(text)
    except TimeoutError as error:
        raise Unreachable(f"it did not answer within {connection.timeout:.0f} s") from error
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise Unreachable("its connection failed") from error
    raise (Leased if response.status == HTTPStatus.CONFLICT else Unreachable)(text)


def dial(address: Address, timeout_seconds: float = HEARTBEAT_TIMEOUT_SECONDS) -> http.client.HTTPConnection:
    return http.client.HTTPConnection(address.host, address.port + AGENT_PORT_OFFSET, timeout=timeout_seconds)


class AgentMember:
    """A node with an agent. Polling it is the heartbeat, renews the lease and brings in its samples."""

    def __init__(self, address: Address, recorder: Recorder) -> None:
        self.address = address
        self.lost: str | None = None
        self._recorder = recorder
        self.on_lines: Callable[[list[str]], None] | None = None
        self._request = Request(run_id=recorder.result.id)
        self._connection = dial(address)
        self._talking = threading.Lock()
        self._launch_number: int | None = None
        self._clock_offset = 0.0
        self._offset_error = math.inf
        self.report = self._exchange("/lease")
        threading.Thread(target=self._beat, daemon=True).start()

    @property
    def cpus(self) -> list[int] | None:
        return self.report.cpus

    def launch(self, launch: Launch) -> None:
        self._launch_number = None
        request = Request(run_id=self._request.run_id, launch=launch)
        with closing(dial(self.address, 2 * SERVER_START_SECONDS)) as connection:
            self._launch_number = ask(connection, "/launch", request).launches

    def exit_code(self) -> int | None:
        report = self.report
        return report.exit_code if report.launches == self._launch_number else None

    def failure(self) -> str | None:
        code = self.exit_code()
        if self.lost or code is None:
            return self.lost
        if self.report.out_of_memory:
            return "it was killed for running out of memory"
        return f"its process was killed by signal {-code}" if code < 0 else f"its process ended with status {code}"

    def release(self) -> None:
        with self._talking, suppress(TfrigError), closing(self._connection):
            if not self.lost:
                self.lost = "it was released"
                self.report = self._exchange("/release")

    def _beat(self) -> None:
        while True:
            time.sleep(POLL_SECONDS)
            with self._talking:
                if self.lost:
                    return
                try:
                    self.report = self._exchange("/poll")
                except TfrigError as error:
                    self.lost = str(error)
                    self._connection.close()

    def _exchange(self, path: str) -> Report:
        recorder, name = self._recorder, self.address.name
        sent = recorder.now()
        report = ask(self._connection, path, self._request)
        round_trip = recorder.now() - sent
        # The quickest answer bounds the offset between the clocks best. An old bound loosens, as clocks drift.
        self._offset_error += 1e-4 * POLL_SECONDS
        if round_trip < self._offset_error:
            self._offset_error, self._clock_offset = round_trip, sent + round_trip / 2 - report.clock_seconds
        recorder.node(name, self.address.role)
        recorder.add_report(name, report, self._clock_offset)
        if report.lines and self.on_lines:
            self.on_lines(report.lines)
        return report
