"""Noticing that the outer momentum of `--merge auto` hurts, and deciding from where on to lower it.

The training loss is averaged over windows of examples. When several windows in a row set no new low, the run backs
off: it halves the momentum's scale. If the loss has also risen, the weights may be damaged, so the run first goes back
to before its best window. If the loss stalls or rises early, while it is high and erratic, the run goes back to its
start. Decisions depend on counts of examples and never on time, which keeps sync repeatable.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from tfrig.common.checkpoint import Arrays, LossHistory
from tfrig_trainer.training.outer_optimizer import OuterOptimizer

#: A window is this part of the run, or an epoch if that is less, and grows to this part of the examples so far.
WINDOW_SHARE = 0.05
#: The mean loss of fewer examples is mostly noise.
MIN_WINDOW_EXAMPLES = 1000
#: The number of windows without a new low after which the run backs off. One outlier in the data can spoil two.
PATIENCE = 3
#: A loss is clearly higher than another if it exceeds that by this part of it, and by this part of the loss's fall
#: since the first window. The second keeps the noise of a loss near 0 from counting.
CLEAR_RISE = 0.1
CLEAR_PART_OF_FALL = 0.01
#: A loss is high until it has lost this part of its first window's value.
LOW_LOSS_FALL = 0.9
#: A stall is early within this part of the run, so that half the scale can still get as far, and within these epochs.
EARLY_SHARE = 0.5
EARLY_EPOCHS = 10
#: A loss that has risen by this many times its first value has blown up, though it may never overflow.
BLOWN_UP = 100

#: A function from weights to their loss on each of a few fixed training batches, or to nothing if that is unknown.
SampleLosses = Callable[[Arrays], Sequence[float]]


class LossRegressed(Exception):
    """The momentum may have damaged the weights. The message says what was seen."""


class LossMonitor:
    """A watcher of the training loss that lowers the outer momentum. A position is a number of examples done."""

    def __init__(self, outer: OuterOptimizer, history: LossHistory, sample_losses: SampleLosses) -> None:
        self._outer = outer
        self._sample_losses = sample_losses
        self._before_cool_down: Arrays | None = None
        self.history = history.model_copy(deep=True)

    def outer_at(self, done: int) -> OuterOptimizer:
        """Return the outer optimizer with the back-offs that hold once ``done`` examples are in the weights."""
        in_force = [position for position in self.history.backoffs if position <= done]
        return replace(self._outer, backoffs=len(in_force))

    @property
    def safe_position(self) -> int:
        """The number of examples to go back to, should the weights turn out to be damaged."""
        return min(self.history.safe_position, self._outer.cool_down_start)

    def positions_to_keep(self, done: int) -> list[int]:
        """Return the positions that the run may yet go back to, each of which needs a checkpoint at or before it."""
        if not self._outer.may_have_momentum:
            return []
        return [self.safe_position, min(done - self.history.window_examples, self._outer.cool_down_start)]

    def can_back_off(self, workers: int) -> bool:
        """Return whether there is any outer momentum left to lower."""
        return self.outer_at(self.safe_position).has_momentum(workers)

    def has_blown_up(self, loss: float) -> bool:
        first = self.history.first_loss
        return bool(first and loss - first > BLOWN_UP * abs(first))

    def add(self, loss: float, examples: int, done: int, workers: int) -> None:
        """Count a commit of ``examples`` with this mean loss, after which ``done`` are in the weights.

        Raises LossRegressed if the run should go back.
        """
        history = self.history
        if history.first_loss is None:
            history.first_loss = loss
        history.window_loss_sum += loss * examples
        history.window_examples += examples
        window_start = done - history.window_examples
        if history.window_examples < self._window_length(window_start):
            return
        self._close_window(window_start)
        if len(history.since_best) == PATIENCE:
            self._judge_recent_windows(done, workers)

    def watch_cool_down(self, done: int, workers: int, read_weights: Callable[[], Arrays]) -> None:
        """Keep the weights at the cool-down's start, for ``check_last_steps``."""
        if self._before_cool_down is None and done >= self._outer.cool_down_start and self.can_back_off(workers):
            self._before_cool_down = read_weights()

    def check_last_steps(self, workers: int, weights: Arrays) -> None:
        """Raise LossRegressed if the final weights are clearly worse than those before the cool-down.

        The training loss cannot show this: a step's loss is computed before its update.
        """
        if self._before_cool_down is None or not self.can_back_off(workers):
            return
        before = self._sample_losses(self._before_cool_down)
        after = self._sample_losses(weights)
        if before and all(map(self._is_clearly_higher, after, before)):
            mean_before = sum(before) / len(before)
            mean_after = sum(after) / len(after)
            raise LossRegressed(f"The loss rose from {mean_before:.3g} to {mean_after:.3g} in the last steps")

    def check_early_stop(self, workers: int) -> None:
        """Raise LossRegressed if a callback stops the run while its loss is clearly above the best."""
        if self.history.since_best and self.can_back_off(workers):
            self._raise_if_risen(min(self.history.since_best))

    def back_off(self, position: int) -> None:
        """Halve the scale from this position on. Back-offs that came after it move there."""
        self.history.backoffs = [*(min(earlier, position) for earlier in self.history.backoffs), position]

    def restore(self, history: LossHistory) -> None:
        """Go on from a checkpoint's history, but keep the back-offs that have been decided since."""
        self.history = history.model_copy(update={"backoffs": self.history.backoffs}, deep=True)
        self._before_cool_down = None

    def _window_length(self, start: int) -> float:
        shortest = min(WINDOW_SHARE * self._outer.total_examples, self._outer.epoch_examples)
        return max(MIN_WINDOW_EXAMPLES, shortest, WINDOW_SHARE * start)

    def _close_window(self, start: int) -> None:
        """Compare the mean loss of the window that began at ``start`` with the best so far."""
        history = self.history
        loss = history.window_loss_sum / history.window_examples
        history.window_loss_sum = 0
        history.window_examples = 0
        if history.first_window is None:
            history.first_window = loss
        if history.best_window is not None and loss >= history.best_window:
            history.since_best.append(loss)
            return
        history.best_window = loss
        history.best_start = start
        history.since_best = []
        if not self._is_early_and_high(start):
            history.safe_position = start

    def _judge_recent_windows(self, done: int, workers: int) -> None:
        """Decide what to do after PATIENCE windows without a new low."""
        history = self.history
        recent = history.since_best
        is_redone = done <= max(history.backoffs, default=0)  # these windows were judged before the run went back
        may_back_off = self.can_back_off(workers) and not is_redone
        if may_back_off:
            self._raise_if_risen(min(recent))
            if self._is_early_and_high(history.best_start) and self._looks_damaged():
                raise LossRegressed(f"The loss stalled at {min(recent):.3g}")
        if self._has_risen(recent[-1]):  # the next windows show whether this rise lasts
            del recent[0]
            return
        if may_back_off and done < self._outer.cool_down_start:  # from there on, the scale falls anyway
            history.backoffs.append(done)
        history.since_best = []
        history.safe_position = done

    def _looks_damaged(self) -> bool:
        """Return whether a stalled loss is erratic or has never fallen. One that has only converged is neither."""
        history = self.history
        has_fallen = self._is_clearly_higher(history.first_loss or 0, history.best_window or 0)
        return self._has_risen(max(history.since_best)) or not has_fallen

    def _is_early_and_high(self, position: int) -> bool:
        """Return whether a best window that starts here may already have lasting damage, such as dead units."""
        first = self.history.first_window or 0
        best = self.history.best_window or 0
        is_early = position < self._outer.epoch_examples * min(EARLY_SHARE * self._outer.epochs, EARLY_EPOCHS)
        return is_early and first - best < LOW_LOSS_FALL * abs(first)

    def _has_risen(self, loss: float) -> bool:
        best = self.history.best_window
        return best is not None and self._is_clearly_higher(loss, best)

    def _raise_if_risen(self, recent: float) -> None:
        if self._has_risen(recent):
            raise LossRegressed(f"The loss rose from {self.history.best_window:.3g} to {recent:.3g}")

    def _is_clearly_higher(self, loss: float, other: float) -> bool:
        first = self.history.first_window
        fall = 0 if first is None else first - other
        return not math.isfinite(loss) or loss - other > max(CLEAR_RISE * abs(other), CLEAR_PART_OF_FALL * fall)
