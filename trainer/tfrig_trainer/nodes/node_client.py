"""The trainer's client of one node, and the reasons for which a node is lost."""

import http.client
import logging
import math
import re
import socket
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from enum import Enum, auto
from http import HTTPStatus
from typing import Any, NamedTuple, Protocol, TypeVar

from pydantic import BaseModel, ValidationError

from tfrig.common.errors import TfrigError
from tfrig.common.job import Address
from tfrig.common.protocol import (
    AGENT_PORT_OFFSET,
    HEARTBEAT_TIMEOUT_SECONDS,
    SERVER_START_SECONDS,
    AgentStatus,
    Answer,
    Launch,
    Question,
    Request,
    agent_headers,
)
from tfrig.common.timeline import Sample, cpu_use
from tfrig_trainer.nodes.call_thread import in_background
from tfrig_trainer.recorder import Recorder

log = logging.getLogger(__name__)


Reply = TypeVar("Reply", bound=BaseModel)
POLL_SECONDS = 0.5
QUICK_POLLING_SECONDS = 0.3
#: The trainer's own agent is a thread of it, which TensorFlow can keep from running while it builds a graph.
OWN_POLL_SECONDS = 120.0
#: Longer than any of the waits that an agent makes while it looks into its process.
INSPECT_SECONDS = 25.0
#: A node that only samples and answers heartbeats uses less than this.
IDLE_CPUS = 0.05
#: Heartbeats bring a node less than this.
IDLE_BYTES_PER_SECOND = 33_000
#: How far two machines' clocks are taken to drift apart, in seconds a second.
CLOCK_DRIFT = 1e-4


class Cause(Enum):
    NO_ANSWER = auto()
    PROCESS_ENDED = auto()
    OUT_OF_MEMORY = auto()
    CALL_FAILED = auto()
    CALL_STUCK = auto()
    RELEASED = auto()


class NodeLoss(NamedTuple):
    """Why a node, or its process, can no longer be used."""

    cause: Cause
    reason: str  # for people: it completes "... was lost: "

    def event_kind(self, role: str) -> str:
        return "out-of-memory" if self.cause is Cause.OUT_OF_MEMORY else f"{role}-lost"


def describe_error(error: BaseException) -> str:
    """Return an error's cause in one line, without TensorFlow's heading and stack or gRPC's details."""
    text = str(getattr(error, "message", None) or error)
    before_stack, _, stack = text.partition("Original stack trace for")
    message = (before_stack or stack).partition("Additional GRPC")[0]
    noise = ("Graph execution error", 'File "', "Detected at", "[[", "Node:", "From /", "<stack traces", "=====")
    lines = [line.strip() for line in message.splitlines()]
    # An error that several tasks report comes once from each, after its code and that task's name.
    lines = [line for line in lines if line and not line.startswith(noise) and not re.match(r"[A-Z_]+: From /", line)]
    cause = " ".join(dict.fromkeys(lines))
    return (cause or type(error).__name__)[:600].rstrip(".")


RELEASED = NodeLoss(Cause.RELEASED, "it was released")


class Unreachable(TfrigError):
    """A node did not answer, or could not do what was asked."""


class WrongSecret(Unreachable):
    """A node's agent asks for a secret that this trainer does not have."""


class WrongVersion(Unreachable):
    """A node's agent belongs to a tfrig whose status has other fields than this one's."""


class Leased(TfrigError):
    """A node belongs to another run."""


class NodeClient(ABC):
    """A node from the taking of its lease until it is lost. A node that comes back gets a new client."""

    address: Address
    cpus: list[int] | None = None
    uses_gpu = False
    lost: NodeLoss | None = None

    @abstractmethod
    def launch(self, launch: Launch) -> Future[None]:
        """Replace the node's process, whose failure no longer counts. The future is done once a server listens."""

    def failure(self) -> NodeLoss | None:
        """Return why the node or its process is gone, or None."""
        return self.lost

    def is_idle(self, seconds: float) -> bool:
        """Return whether the node is known to have done next to nothing for so long."""
        return False

    def release(self) -> None:
        self.lost = self.lost or RELEASED


def _moves_data(samples: Sequence[Sample], *counters: str) -> bool:
    """Return whether any of these byte counters grew by more than heartbeats explain."""
    if not samples:
        return False
    first, last = samples[0], samples[-1]
    moved = max((getattr(last, counter) or 0) - (getattr(first, counter) or 0) for counter in counters)
    return bool(moved > IDLE_BYTES_PER_SECOND * max(3, last.seconds - first.seconds))


def read_status(address: Address, timeout_seconds: float = HEARTBEAT_TIMEOUT_SECONDS) -> AgentStatus:
    """Return the status of a node's agent, without taking its lease."""
    with closing(agent_connection(address, timeout_seconds)) as connection:
        return _request(connection, "/status", None, AgentStatus)


def _request(connection: http.client.HTTPConnection, path: str, request: BaseModel | None, kind: type[Reply]) -> Reply:
    """Send one request to an agent. This uses http.client, as requests takes five times the CPU and obeys proxies."""
    try:
        body = request.model_dump_json().encode() if request else None
        connection.request("POST" if request else "GET", path, body, agent_headers())
        response = connection.getresponse()
        text = response.read().decode()
        if response.status == HTTPStatus.OK:
            return kind.model_validate_json(text)
    except TimeoutError as error:
        raise Unreachable(f"it did not answer within {connection.timeout:.0f} s") from error
    except (OSError, ValueError, http.client.HTTPException) as error:
        if isinstance(error, ValidationError) and '"boot_id"' in text:  # every version's status has this field
            raise WrongVersion("it runs another version of tfrig") from error
        raise Unreachable("its connection failed") from error
    if response.status == HTTPStatus.CONFLICT:
        raise Leased(text)
    if response.status == HTTPStatus.UNAUTHORIZED:
        raise WrongSecret(text)
    raise Unreachable(text)


def agent_connection(
    address: Address, timeout_seconds: float = HEARTBEAT_TIMEOUT_SECONDS
) -> http.client.HTTPConnection:
    return http.client.HTTPConnection(address.host, address.port + AGENT_PORT_OFFSET, timeout=timeout_seconds)


class OutputListener(Protocol):
    """A receiver of the output of a node's process."""

    def takes_output(self) -> bool: ...

    def on_output(self, lines: list[str], open_line: str) -> None: ...


class AgentClient(NodeClient):
    """A node with an agent. Polling it is the heartbeat, renews the lease and brings in its samples and output."""

    def __init__(self, address: Address, recorder: Recorder) -> None:
        self.address = address
        self.listener: OutputListener | None = None
        self.leave_files = False  # whether the node is to keep the run's files when it is released
        self._recorder = recorder
        self._run_id = recorder.result.id
        timeout_seconds = OWN_POLL_SECONDS if address.role in ("trainer", "evaluator") else HEARTBEAT_TIMEOUT_SECONDS
        self._connection = agent_connection(address, timeout_seconds)
        self._poll_lock = threading.Lock()
        self._poll_now = threading.Event()  # wakes the heartbeat early
        self._poll_quickly_until = 0.0
        self._waiting_sockets: set[socket.socket] = set()  # those on which the agent holds a /wait request
        self._launch_number: int | None = None  # None while no process of this client's is known to run
        self._clock_offset = 0.0  # the run's time minus the agent's
        self._offset_error = math.inf
        self._samples: deque[Sample] = deque(maxlen=1000)  # over a minute of them
        self._status = self._poll("/lease")
        threading.Thread(target=self._heartbeat, daemon=True).start()

    def launch(self, launch: Launch) -> Future[None]:
        def start() -> None:
            with closing(agent_connection(self.address, 2 * SERVER_START_SECONDS)) as connection:
                status = _request(connection, "/launch", Request(run_id=self._run_id, launch=launch), AgentStatus)
            self._launch_number = status.launches
            if launch.command:
                threading.Thread(target=self._poll_at_exit, daemon=True).start()
            self._recorder.set_environment(
                self.address.name, launch.folder, status.added_environment | launch.environment
            )

        self._launch_number = None
        return in_background(start)

    def stop(self) -> Future[None]:
        """End the node's process, and fetch the last of its output. The future never fails for a lost node."""

        def call() -> None:
            if self.lost:
                return
            try:
                with closing(agent_connection(self.address, INSPECT_SECONDS)) as connection:
                    _request(connection, "/stop", Request(run_id=self._run_id), AgentStatus)
                with self._poll_lock:
                    self._status = self._poll("/poll")
            except TfrigError:
                log.debug("Could not stop the process on %s", self.address.name, exc_info=True)

        self._launch_number = None
        return in_background(call)

    def inspect(self, **question: Any) -> Future[Answer]:
        """Ask a Question, and record the profile data in its answer. A node that is gone gives an empty answer."""

        def call() -> Answer:
            if self.lost:
                return Answer()
            try:
                with closing(agent_connection(self.address, INSPECT_SECONDS)) as connection:
                    answer = _request(connection, "/inspect", Question(run_id=self._run_id, **question), Answer)
                self._recorder.profile.add_answer(self.address.name, answer, self._clock_offset)
            except TfrigError:
                log.debug("Could not inspect the process on %s", self.address.name, exc_info=True)
                return Answer()
            return answer

        return in_background(call)

    def type(self, command: str) -> None:
        """Pass a command on to the script's pdb, and poll quickly for a while, so that its answer comes soon."""
        self._poll_quickly_until = time.monotonic() + QUICK_POLLING_SECONDS
        self.inspect(command=command).add_done_callback(lambda _: self._poll_now.set())

    @property
    def prompt(self) -> int:
        """How many commands the running script's pdb has asked for."""
        return self._status.prompt if self._status.launches == self._launch_number and not self.failure() else 0

    @property
    def looked_for_checkpoint_at(self) -> float | None:
        """When the script last did, on the run's clock."""
        at = self._status.looked_for_checkpoint_at
        return None if at is None else at + self._clock_offset

    @property
    def received(self) -> list[str]:
        """The names of the archives that the node has of this run."""
        return self._status.received

    @property
    def allowed_networks(self) -> list[str]:
        """The networks of `tfrig server --allow`."""
        return self._status.permanent.allowed_networks if self._status.permanent else []

    @property
    def shm_is_full(self) -> bool:
        return self._status.shm_is_full

    def idle_seconds(self) -> float:
        """Return how long the process has used next to no CPU or GPU, and moved next to no data."""
        recent = list(self._samples)[-30:]  # about 3 s
        gpu_is_busy = any((sample.gpu_use or 0) > IDLE_CPUS for sample in recent)
        return 0 if gpu_is_busy or self.receives_data(len(recent)) else self._status.idle_seconds

    def receives_data(self, samples: int = 5) -> bool:
        """Return whether a ps or a worker received data during its last samples, of which there are ten a second."""
        return self.address.role != "trainer" and _moves_data(list(self._samples)[-samples:], "rx_bytes")

    def exit_code(self) -> int | None:
        """Return the exit code of the latest launch, or None if it is not known to have ended."""
        status = self._status
        return status.exit_code if status.launches == self._launch_number else None

    def failure(self) -> NodeLoss | None:
        code = self.exit_code()
        if self.lost or code is None:
            return self.lost
        if self._status.out_of_memory:
            return NodeLoss(Cause.OUT_OF_MEMORY, "it was killed for running out of memory")
        how = f"was killed by signal {-code}" if code < 0 else f"ended with status {code}"
        return NodeLoss(Cause.PROCESS_ENDED, f"its process {how}")

    def is_idle(self, seconds: float) -> bool:
        """Return whether the node has used next to no CPU and moved next to no data. One with a GPU is never idle."""
        since = self._status.clock_seconds - seconds
        recent = [sample for sample in list(self._samples) if sample.seconds >= since]
        use = cpu_use(recent)
        return (
            use is not None
            and use < IDLE_CPUS
            and not self.uses_gpu
            and not _moves_data(recent, "rx_bytes", "tx_bytes")
        )

    def release(self) -> None:
        with self._poll_lock, closing(self._connection):
            if self.lost:
                return
            self.lost = RELEASED
            self._poll_now.set()
            try:
                self._poll("/release")
            except TfrigError:
                log.debug("Could not release %s, whose lease will run out", self.address.name, exc_info=True)

    def _heartbeat(self) -> None:
        """Poll until the node is lost or released."""
        while True:
            is_hurried = self._status.output_is_waiting or time.monotonic() < self._poll_quickly_until
            self._poll_now.wait(0.01 if is_hurried else POLL_SECONDS)
            self._poll_now.clear()
            with self._poll_lock:
                if self.lost:
                    self._abort_waits()
                    return
                try:
                    takes_output = not self.listener or self.listener.takes_output()
                    status = self._poll("/poll", takes_output)
                    if not takes_output and status.exit_code != self._status.exit_code:
                        status = self._poll("/poll")  # an exit is reported only together with the last lines
                    self._status = status
                except TfrigError as error:
                    self.lost = NodeLoss(Cause.NO_ANSWER, str(error))
                    log.debug("Lost %s", self.address.name, exc_info=True)
                    self._connection.close()

    def _poll_at_exit(self) -> None:
        """Wake the heartbeat as soon as the script ends, through a request that the agent holds until then."""
        try:
            with closing(agent_connection(self.address)) as connection:
                connection.connect()
                waiting = connection.sock
                waiting.settimeout(None)
                self._waiting_sockets.add(waiting)
                try:
                    if not self.lost:  # checked only now, so that _abort_waits cannot miss this socket
                        _request(connection, "/wait", Request(run_id=self._run_id), AgentStatus)
                finally:
                    self._waiting_sockets.discard(waiting)
        except (OSError, TfrigError) as error:  # the regular polls still notice the exit
            log.debug("Stopped waiting for the script's end on %s: %s", self.address.name, error)
        self._poll_now.set()

    def _abort_waits(self) -> None:
        """End the threads in _poll_at_exit, which a lost node would never answer."""
        for waiting in self._waiting_sockets.copy():
            with suppress(OSError):  # it has just been closed
                waiting.shutdown(socket.SHUT_RDWR)

    def _poll(self, path: str, takes_output: bool = True) -> AgentStatus:
        """Send a request that renews the lease, and record the samples and output in its answer."""
        recorder = self._recorder
        name = self.address.name
        request = Request(run_id=self._run_id, takes_output=takes_output, leave_files=self.leave_files)
        sent = recorder.now()
        status = _request(self._connection, path, request, AgentStatus)
        round_trip = recorder.now() - sent
        # The quickest answer bounds the offset between the clocks best. An old bound loosens, as clocks drift.
        self._offset_error += CLOCK_DRIFT * POLL_SECONDS
        if round_trip < self._offset_error:
            self._offset_error = round_trip
            self._clock_offset = sent + round_trip / 2 - status.clock_seconds
        self.cpus = status.cpus
        self.uses_gpu = bool(status.gpu)
        self._samples.extend(status.samples)
        for record in status.log_records:
            log.debug("%s logged: %s", name, record)
        recorder.node(name, self.address.role)
        recorder.add_status(name, status, self._clock_offset)
        if self.listener:
            self.listener.on_output(status.lines, status.open_line)
        return status
