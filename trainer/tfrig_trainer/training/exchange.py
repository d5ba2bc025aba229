"""The interface between the training loop and the cluster. graphs/cluster_exchange.py implements it."""

import logging
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from tfrig.common.checkpoint import Arrays
from tfrig_trainer.nodes.node_client import NodeClient, NodeLoss
from tfrig_trainer.training.ledger import Chunk
from tfrig_trainer.training.outer_optimizer import Scaling

log = logging.getLogger(__name__)


class ChunkRequest(NamedTuple):
    """A chunk with the settings for training on it."""

    chunk: Chunk
    share: float  # its weight in the average over its round
    progress: float  # the part of the run that comes before it, for a falling learning rate
    scaling: Scaling = Scaling()


class ChunkStats(NamedTuple):
    """The sums over a chunk's examples. A figure that the model does not give is None."""

    examples: int
    loss_sum: float | None
    correct: float | None
    compute_seconds: float
    call_seconds: float
    input_seconds: float = 0  # the part of compute_seconds spent waiting for streamed batches
    log_sums: Any = None  # an array that adds up over chunks, from which the callbacks get their training metrics


@dataclass(frozen=True, eq=False)
class Attempt:
    """One worker's try at a chunk. Its change to the weights is committed whole or not at all."""

    worker: NodeClient
    request: ChunkRequest


class CallFailed(Exception):
    """A call failed through no fault of the model."""


class PsLost(Exception):
    """The weights on the ps tasks can no longer be trusted. A call that failed may yet have been applied."""

    def __init__(self, node: str | None, loss: NodeLoss) -> None:
        super().__init__(f"{node or 'A ps'} was lost: {loss.reason}")
        self.node = node
        self.loss = loss


class Exchange(Protocol):
    """The holder of the weights and of the connections to the workers.

    Any method may raise PsLost, after which only ``close`` may be called. A future raises CallFailed, or TfrigError
    where the model is at fault. The future of a lost worker may never be done.
    """

    #: Whether workers read a stream, so that a chunk should begin where its worker's last one ended.
    reads_in_order: bool
    #: Whether a worker that starts elsewhere in the first epoch has to decode all that it skips.
    is_slow_to_seek: bool

    def write(self, weights: Arrays, velocity: Arrays) -> None:
        """Start the ps tasks' servers, with these weights and this velocity of the outer momentum."""

    def replace_weights(self, weights: Arrays) -> None:
        """Put other weights on the ps tasks, while no attempt is open."""

    def send_edited_variables(self) -> None:
        """Give the workers any variable of the step, other than a weight, that was changed in the trainer."""

    def connect(self, worker: NodeClient, optimizer: Arrays | None) -> Future[None]:
        """Give a worker a fresh server, with the model, the data and this state of its optimizer."""

    def disconnect(self, worker: NodeClient) -> None: ...

    def submit(self, attempt: Attempt) -> Future[ChunkStats]:
        """Have the worker pull the weights, train and stage its change."""

    def wait(self, calls: Collection[Future[Any]], seconds: float) -> None:
        """Wait until one of the calls is done or the time is up."""

    def commit(self, attempts: Sequence[Attempt]) -> None:
        """Apply the staged changes to the weights, in this order."""

    def discard(self, attempt: Attempt) -> None:
        """Leave no trace of an attempt, whether it has failed, is still running or has staged its change."""

    def read(self) -> Arrays: ...

    def read_velocity(self) -> Arrays: ...

    def read_optimizer(self, worker: NodeClient) -> Future[Arrays]:
        """Read the state of a worker's inner optimizer, once it has finished any chunk that it has."""

    def close(self) -> None: ...


def arrived_optimizers(reads: Iterable[Future[Arrays]]) -> list[Arrays]:
    """Return the states from those calls of ``Exchange.read_optimizer`` that have succeeded by now."""
    states = []
    for read in reads:
        if not read.done():
            continue
        if error := read.exception():
            log.debug("A worker's optimizer could not be read", exc_info=error)
        else:
            states.append(read.result())
    return states
