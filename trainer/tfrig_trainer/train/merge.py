"""How far a round takes the weights. With `--merge auto` it is as far as its steps would take one process.

Averaging leaves each of N workers 1/N of the progress, and a gain of about N wins that back. The gain comes from a
higher learning rate as far as that is safe, and the rest from momentum on the merged change. Each chunk's settings
follow from the run's progress and the number of workers alone. The only state is the velocity, on the ps tasks.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from tfrig.common.chunks import ChunkBounds
from tfrig_trainer.train.ledger import MAX_LENGTHENED_STEPS, auto_local_steps

#: The gain is this many times the workers, and falls to 1 over this last part of the run, which calms the weights.
GAIN_PER_WORKER, FALLING_PART = 1.5, 0.3
#: That of 16 workers.
MAX_GAIN = 24.0
#: Momentum takes about as many rounds to build up as its gain. `auto` local steps leave this many times that.
ROUNDS_PER_GAIN, MIN_ROUNDS_PER_GAIN = 7, 2
#: At a higher rate, workers drift apart sooner.
ROUNDS_PER_WORKER = 2
#: A single step can overshoot, which momentum would build on. The second step takes that back.
MIN_LOCAL_STEPS = 2
#: With fewer steps for each worker, a convolutional model ended over a point behind one process.
MIN_WORKER_STEPS = 150
#: A falling rate is set once for each chunk, so lengthening leaves a worker this many.
MIN_LENGTHENED_CHUNKS = 20
#: In async a change is about a round old. On a quadratic, momentum then swings ever wider from a push of 0.55.
MAX_ASYNC_PUSH = 0.4


class Scaling(NamedTuple):
    """For a chunk's steps and for merging its change. The defaults are plain averaging."""

    rate_factor: float = 1
    #: Where the run's own count of steps stands, and how far each local step takes it.
    first_step: int = 0
    stride: int = 1
    #: The optimizer's own momentum is raised to this power, so that it spans as many of the run's steps as before.
    momentum_power: int = 1
    #: In a whole round: the part of the velocity that stays, and the part that is added to the weights.
    decay: float = 0
    push: float = 0
    #: The learning rate that callbacks have set, over the first one.
    rate_scale: float = 1

    def leak_and_push(self, share: float) -> tuple[float, float]:
        """For a change with this share of a round: the part of the velocity that is lost, and the push."""
        return 1 - self.decay**share, self.push * share


@dataclass(frozen=True)
class MergeRule:
    sync: bool
    epoch_examples: int
    batch_size: int
    epochs: float
    given_local_steps: int | None = None
    #: Whether schedules and moving statistics count all workers' steps. If not, the rule is `--merge average`.
    is_paced: bool = True
    #: If there is a reason, the changes are averaged with no gain.
    why_no_gain: str | None = None
    max_rate_factor: float = 1
    sgd_momentum: float = 0
    #: With over two workers, for a learning rate at which the whole gain overshoots on stale changes.
    halves_gain: bool = False
    #: An exchange then grows with its chunk, so a longer one saves little.
    exchanges_rows: bool = False

    def fallen_back(self) -> "MergeRule":
        return replace(self, why_no_gain="the run diverged with a gain")

    @property
    def epoch_steps(self) -> int:
        return math.ceil(self.epoch_examples / self.batch_size)

    def worker_steps(self, workers: int) -> float:
        return self.epoch_steps * self.epochs / workers

    def peak_gains(self, workers: int) -> tuple[float, float]:
        """From the learning rate, and from momentum."""
        rate_factor, momentum_gain = self._wanted_gains(workers)
        rounds = self.worker_steps(workers) / min(self.local_steps(workers), math.ceil(self.epoch_steps / workers))
        return rate_factor, max(1, min(momentum_gain, rounds / MIN_ROUNDS_PER_GAIN))

    @property
    def may_have_gain(self) -> bool:
        """With some number of workers."""
        return self.is_paced and not self.why_no_gain

    def has_gain(self, workers: int) -> bool:
        return self.peak_gains(workers) != (1, 1)

    def has_half_gain(self, workers: int) -> bool:
        """Whether that is its limit. In a short run it is the rounds that limit the gain, halved or not."""
        return self._halves(workers) and self.peak_gains(workers) == self._wanted_gains(workers)

    def has_momentum(self, workers: int) -> bool:
        return self.peak_gains(workers)[1] > 1

    def local_steps(self, workers: int) -> int:
        """It does not depend on timing, so that sync is repeatable."""
        usual = auto_local_steps(self.epoch_examples, self.batch_size, workers)
        return self.given_local_steps or min(self._most_steps(workers), usual)

    def chunk_bounds(self, workers: int) -> ChunkBounds:
        """For async, where timing may lengthen a chunk. The workers still meet in every epoch."""
        usual, share = self.local_steps(workers), math.ceil(self.epoch_steps / workers)
        longest = min(self._most_steps(workers), share, int(self.worker_steps(workers) / MIN_LENGTHENED_CHUNKS))
        longest = max(usual, min(longest, MAX_LENGTHENED_STEPS))
        return ChunkBounds(usual, usual if self.exchanges_rows else longest, self.epoch_steps)

    def steps_needed(self, workers: int) -> int:
        """By each worker, for the gain to make up for the averaging."""
        if self._wanted_gains(workers) == (1, 1):
            return 0
        return max(
            MIN_WORKER_STEPS, math.ceil(self._wanted_rounds(workers) * (self.given_local_steps or MIN_LOCAL_STEPS))
        )

    def scaling(self, examples_done: int, workers: int, rate_scale: float = 1) -> Scaling:
        epoch, examples = divmod(examples_done, self.epoch_examples)
        first_step = epoch * self.epoch_steps + examples // self.batch_size
        plain = Scaling(first_step=first_step, stride=workers, rate_scale=rate_scale)
        rate_factor, gain = self.peak_gains(workers)
        rate_factor = min(rate_factor, max(1, self.max_rate_factor / max(1, rate_scale)))
        if (peak := rate_factor * gain) == 1:
            return plain
        left = 1 - examples_done / (self.epoch_examples * self.epochs)
        # Both kinds of gain fall together.
        power = math.log(1 + (peak - 1) * min(1, left / FALLING_PART), peak)
        rate_factor, gain = rate_factor**power, gain**power
        decay = push = 1 - 1 / gain  # Nesterov's momentum
        if not self.sync and gain > 1:
            push = min(push, MAX_ASYNC_PUSH / (1 - 0.5 / workers) ** 2)
            decay = (1 - push / (gain - 1) / workers) ** workers  # the same gain, which builds up more slowly
        return plain._replace(rate_factor=rate_factor, momentum_power=workers, decay=decay, push=push)

    def _most_steps(self, workers: int) -> int:
        return max(MIN_LOCAL_STEPS, int(self.worker_steps(workers) / self._wanted_rounds(workers)))

    def _halves(self, workers: int) -> bool:
        return self.halves_gain and workers > 2

    def _wanted_gains(self, workers: int) -> tuple[float, float]:
        if workers == 1 or not self.may_have_gain:
            return 1, 1
        gain = min(MAX_GAIN, GAIN_PER_WORKER * workers) / (2 if self._halves(workers) else 1)
        rate_factor = min(gain, self.max_rate_factor)
        return rate_factor, gain / rate_factor

    def _wanted_rounds(self, workers: int) -> float:
        rate_factor, momentum_gain = self._wanted_gains(workers)
        if rate_factor * momentum_gain == 1:
            return 1
        return max(ROUNDS_PER_GAIN * momentum_gain, ROUNDS_PER_WORKER * min(workers, MAX_GAIN / GAIN_PER_WORKER))
