"""The outer optimizer of local SGD: how the workers' pseudo-gradients are applied to the weights.

A pseudo-gradient is the update that a worker's local steps made. Here it is the weights after minus the weights before,
so it is added. Averaging those of N workers moves the weights 1/N as far as one process would go in the same number of
steps. `--merge auto` scales the average back up with Nesterov momentum, as in BMUF (Chen and Huo 2016) and DiLoCo
(https://huggingface.co/papers/2311.08105). Momentum m multiplies a steady update by 1 / (1 - m), called the scale, and
mostly cancels one that changes its sign. So it speeds up the directions in which training is slow, and spares those in
which a higher learning rate would diverge. The learning rate of the model's own optimizer, the inner one, is never
raised.

The settings are a pure function of the run's progress. The only state is the velocity, on the ps tasks.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from tfrig.common.chunk_length import ChunkBounds
from tfrig_trainer.recorder import Recorder
from tfrig_trainer.training.ledger import MAX_LENGTHENED_STEPS, auto_local_steps

#: The scale warms up from 1 over at most this first part of the run, and falls to 0 over this last part.
#: Its peak is N / (1 - RAMP), so that its mean over the run is about N.
RAMP = 0.2
#: The scale makes up for at most this many workers.
MAX_SCALED_WORKERS = 16
#: Momentum with a scale of s takes about s rounds to build up. `--local-steps auto` gives a run at least
#: ROUNDS_PER_SCALE * s rounds. In a run of fewer than MIN_ROUNDS_PER_SCALE * s, the scale is lowered.
ROUNDS_PER_SCALE = 8
MIN_ROUNDS_PER_SCALE = 2
#: Shorter chunks leave the inner optimizer no momentum, and no steps in which to take back an overshoot.
MIN_LOCAL_STEPS = 3
#: A falling learning rate is set once for each chunk, so longer chunks must still leave each worker this many.
MIN_LENGTHENED_CHUNKS = 20
#: How many of the latest notes to the user a run's result keeps.
NOTES_KEPT = 20


class Scaling(NamedTuple):
    """The settings for one chunk's local steps, and for applying its update. The defaults are plain averaging."""

    #: The global step, counted over all workers, at the chunk's start; and how far each local step advances it.
    first_step: int = 0
    stride: int = 1
    #: The learning rate that callbacks have set, as a multiple of ``Recipe.base_rate``.
    rate_scale: float = 1
    #: An upper limit on the inner optimizer's momentum.
    max_inner_momentum: float = 1
    #: The worker starts from the pulled weights plus this multiple of its own previous update.
    lookahead: float = 0
    #: The outer optimizer's learning rate and Nesterov momentum.
    outer_rate: float = 1
    outer_momentum: float = 0

    def coefficients(self, share: float) -> tuple[float, float, float]:
        """Return (rate, decay, momentum) for a chunk that is this share of a round. The ps applies them as:

        velocity += rate * pseudo_gradient - decay * velocity
        weights += rate * pseudo_gradient + momentum * velocity

        Summed over a round, that is one step of SGD with Nesterov momentum on the averaged pseudo-gradient.
        """
        rate = share * self.outer_rate
        decay = share * (1 - self.outer_momentum)
        momentum = share * self.outer_momentum
        return rate, decay, momentum


@dataclass(frozen=True)
class OuterOptimizer:
    """The schedule of the outer optimizer, and the length of chunks that suits it, for any number of workers."""

    sync: bool
    epoch_examples: int
    batch_size: int
    epochs: float
    given_local_steps: int | None = None
    #: Whether schedules and moving averages advance by the global step. False under `--merge average`.
    uses_global_step: bool = True
    #: Why this model's updates are only averaged, if they are.
    why_no_momentum: str | None = None
    #: The inner optimizer's own momentum, such as Adam's beta_1.
    inner_momentum: float = 0
    #: Whether large tables are exchanged by rows. An exchange then grows with its chunk, so a longer one saves little.
    exchanges_rows: bool = False
    #: How often the run has backed off. Each time halves the number of workers that the scale makes up for.
    backoffs: int = 0

    @property
    def epoch_steps(self) -> int:
        return math.ceil(self.epoch_examples / self.batch_size)

    @property
    def total_examples(self) -> float:
        return self.epoch_examples * self.epochs

    @property
    def cool_down_start(self) -> int:
        """The number of examples after which the scale falls."""
        return math.ceil((1 - RAMP) * self.total_examples)

    @property
    def may_have_momentum(self) -> bool:
        """Whether there is outer momentum for some number of workers."""
        return self.uses_global_step and not self.why_no_momentum

    def global_step(self, done: int) -> int:
        """Return the steps that one process takes for this many examples."""
        epochs, examples = divmod(done, self.epoch_examples)
        return epochs * self.epoch_steps + examples // self.batch_size

    def has_momentum(self, workers: int) -> bool:
        return self.peak_scale(workers) > 1

    def peak_scale(self, workers: int) -> float:
        """Return the largest factor on the averaged update."""
        steps = min(self.local_steps(workers), math.ceil(self.epoch_steps / workers))
        rounds = self.worker_steps(workers) / steps
        return max(1, min(self._wanted_scale(workers), rounds / MIN_ROUNDS_PER_SCALE))

    def max_inner_momentum(self, workers: int) -> float:
        """Return the inner momentum whose memory, 1 / (1 - momentum) steps, is half a chunk.

        A longer memory carries on across exchanges, where it adds to the outer momentum and makes training oscillate.
        """
        if not self.has_momentum(workers):
            return 1
        return max(0, 1 - 2 / self.local_steps(workers))

    def scaling(self, done: int, middle: float, workers: int) -> Scaling:
        """Return the settings for a chunk that is assigned once ``done`` examples are in the weights.

        ``middle`` is the number of examples that will have been assigned halfway through the chunk's round.
        """
        plain = Scaling(first_step=self.global_step(done), stride=workers)
        if not self.has_momentum(workers):
            return plain
        peak = self.peak_scale(workers)
        warming = 1 + (peak - 1) * middle / self._warm_up_examples(workers)
        cooling = peak * (1 - middle / self.total_examples) / RAMP
        scale = min(warming, peak, cooling)
        outer_rate = min(1, scale)
        # In async, the other workers' updates land while this one computes, and on weights that stale the momentum
        # would oscillate. The worker's own last update predicts theirs, of which about half are still to come.
        lookahead = 0 if self.sync else outer_rate * (1 - 1 / workers) / 2
        return plain._replace(
            max_inner_momentum=self.max_inner_momentum(workers),
            lookahead=lookahead,
            outer_rate=outer_rate,
            outer_momentum=momentum_for(scale),
        )

    def worker_steps(self, workers: int) -> float:
        """Return the steps that each worker takes in the whole run."""
        return self.epoch_steps * self.epochs / workers

    def worker_steps_needed(self, workers: int) -> int:
        """Return the steps that each worker needs for the momentum to make up for the averaging."""
        if self._wanted_scale(workers) == 1:
            return 0
        return math.ceil(self._wanted_rounds(workers) * (self.given_local_steps or MIN_LOCAL_STEPS))

    def local_steps(self, workers: int) -> int:
        """Return the usual length of a chunk. It does not depend on timing, so that sync is repeatable."""
        usual = auto_local_steps(self.epoch_examples, self.batch_size, workers)
        return self.given_local_steps or min(self._most_steps(workers), usual)

    def chunk_bounds(self, workers: int) -> ChunkBounds:
        """Return how far timing may lengthen a chunk in async. The workers still synchronize in every epoch."""
        usual = self.local_steps(workers)
        if self.exchanges_rows:
            return ChunkBounds(usual, usual, self.epoch_steps)
        longest = min(
            self._most_steps(workers),
            math.ceil(self.epoch_steps / workers),
            int(self.worker_steps(workers) / MIN_LENGTHENED_CHUNKS),
            MAX_LENGTHENED_STEPS,
        )
        return ChunkBounds(usual, max(usual, longest), self.epoch_steps)

    def _wanted_scale(self, workers: int) -> float:
        """Return the peak scale that would make up for averaging, given enough rounds."""
        scaled_workers = min(workers, MAX_SCALED_WORKERS) * 0.5**self.backoffs
        if scaled_workers <= 1 or not self.may_have_momentum:
            return 1
        return scaled_workers / (1 - RAMP)

    def _wanted_rounds(self, workers: int) -> float:
        """Return the rounds that the run needs for the wanted scale."""
        scale = self._wanted_scale(workers)
        return 1 if scale == 1 else ROUNDS_PER_SCALE * scale

    def _most_steps(self, workers: int) -> int:
        """Return the longest chunk that leaves the run its wanted rounds."""
        return max(MIN_LOCAL_STEPS, int(self.worker_steps(workers) / self._wanted_rounds(workers)))

    def _warm_up_examples(self, workers: int) -> float:
        """Return the warm-up's length. It stops growing with the run's, since EarlyStopping may end that early."""
        round_examples = workers * self.batch_size * auto_local_steps(self.epoch_examples, self.batch_size, workers)
        return RAMP * min(self.total_examples, self._wanted_rounds(workers) * round_examples)


def momentum_for(scale: float) -> float:
    """Return the momentum that multiplies a steady update by ``scale``, or 0 for a scale of 1 or less."""
    return 1 - 1 / max(1, scale)


def note_outer_optimizer(outer: OuterOptimizer, workers: int, recorder: Recorder) -> None:
    """Tell the user what the outer optimizer does, if that has changed, and add it to the result's config."""
    notes = recorder.result.config.setdefault("merge_changes", [])
    if not outer.uses_global_step or not workers:
        return
    if workers == 1 and not notes:
        return
    text = describe_outer_optimizer(outer, workers)
    if notes and notes[-1] == text:
        return
    recorder.say(text)
    notes[:] = [*notes, text][-NOTES_KEPT:]
    if not outer.backoffs and (warning := warn_of_few_steps(outer, workers)):
        recorder.say(warning)


def describe_outer_optimizer(outer: OuterOptimizer, workers: int) -> str:
    if workers == 1:
        return "With 1 worker, there are no updates to average."
    momentum = momentum_for(outer.peak_scale(workers))
    if outer.backoffs:
        lowered = f"lowered to {momentum:.2g}" if momentum else "turned off"
        return f"The loss has stopped falling, so momentum on the averaged update of {workers} workers is {lowered}."
    if not momentum:
        why = outer.why_no_momentum or "the run has too few rounds"
        return (
            f"Local SGD on {workers} workers, with no momentum on the averaged update, since {why}. "
            "The run may need more epochs than Keras fit."
        )
    text = f"Local SGD on {workers} workers, with Nesterov momentum {momentum:.2g} on the averaged update"
    limit = outer.max_inner_momentum(workers)
    if limit < outer.inner_momentum:
        text += f", and the optimizer's own momentum lowered from {outer.inner_momentum:g} to {limit:.2g}"
    return f"{text} (--merge auto)."


def warn_of_few_steps(outer: OuterOptimizer, workers: int) -> str | None:
    """Return a warning if the run is too short for the momentum to make up for averaging."""
    steps = outer.worker_steps(workers)
    needed = outer.worker_steps_needed(workers)
    if steps >= needed:
        return None
    to_lower = "--workers or --local-steps" if (outer.given_local_steps or 0) > MIN_LOCAL_STEPS else "--workers"
    return (
        f"Each of {workers} workers gets only {steps:.0f} steps, and with fewer than {needed} the model may end worse "
        f"than in one process. Raise --epochs, or lower {to_lower}."
    )


def warn_of_new_length(outer: OuterOptimizer, workers: int, old_epochs: float, examples_done: int) -> str | None:
    """Return a warning if a resumed run's first part would have had another schedule under its new --epochs."""
    old = replace(outer, epochs=old_epochs)
    if not workers or not examples_done:
        return None
    if not old.has_momentum(workers) and not outer.has_momentum(workers):
        return None

    def first_part(planned: OuterOptimizer) -> tuple[object, ...]:
        ends = (planned.scaling(done, done, workers) for done in (1, examples_done - 1))
        return planned.local_steps(workers), *ends

    if first_part(old) == first_part(outer):
        return None
    return (
        f"--merge auto schedules its momentum by the run's length, which goes from --epochs {old_epochs} to "
        f"{outer.epochs}. The weights will differ from those of one run with --epochs {outer.epochs}."
    )
