"""Who is measured, and with which settings. The peers' scripts are in examples/bench."""

from dataclasses import dataclass
from typing import Literal

#: The test accuracy that each model is raced to.
ACCURACY = {"mlp": 0.975, "cnn": 0.99}
#: A race tries whole runs of these many epochs in turn.
RACE_EPOCHS = range(2, 13)

Group = Literal["local steps", "every step", "one process"]

OWN, OWN_SHORT = "tfrig", "tfrig, fewest epochs"
OWN_ASYNC, OWN_SYNC = "tfrig, 1 local step, async", "tfrig, 1 local step, sync"
STOCK, DDP, LIMIT = "ParameterServerStrategy, 1 step a call", "PyTorch DDP", "the limit"
MIRRORED = "MultiWorkerMirroredStrategy"


@dataclass(frozen=True)
class Contender:
    model: str
    name: str
    group: Group
    #: How long it trains. None for a race, and for tfrig 0 is the model's default.
    epochs: float | None
    script: str | None = None  # None for tfrig itself
    learning_rate: float | None = None
    steps_per_call: int | None = None  # for tfrig, the local steps
    xla: bool = False
    on: str = "single"  # as for `tfrig run`, or "host"
    mode: str = "async"
    by_default: bool = False


_STOCK_50 = "ParameterServerStrategy, 50 steps a call"
_FIT, _FIT_XLA = "Keras fit", "Keras fit, XLA"

# The learning rates of those that race are the best of a few tried. A peer that is slower than
# Keras fit and gets less from an example cannot win a race, so most such run only for their rate.
CONTENDERS = (
    Contender("mlp", OWN, "local steps", 0, by_default=True),
    Contender("mlp", OWN_SHORT, "local steps", None, by_default=True),
    Contender("mlp", OWN_ASYNC, "every step", 3, steps_per_call=1, by_default=True),
    Contender("mlp", OWN_SYNC, "every step", 3, steps_per_call=1, mode="sync"),
    Contender("mlp", STOCK, "every step", None, "stock", 0.35, on="chief", by_default=True),
    Contender("mlp", _STOCK_50, "every step", 2, "stock", 0.35, 50, on="chief"),
    Contender("mlp", MIRRORED, "every step", 1, "fit", 0.7, 50, on="workers"),
    Contender("mlp", DDP, "every step", None, "ddp", 0.7, on="host"),
    Contender("mlp", _FIT, "one process", None, "fit", 0.6, 128),
    Contender("mlp", _FIT_XLA, "one process", None, "fit", 0.6, 128, xla=True, by_default=True),
    Contender("mlp", LIMIT, "one process", 6, "limit", 0.1, 256, xla=True, by_default=True),
    Contender("cnn", OWN_SHORT, "local steps", None, learning_rate=0.4),
    Contender("cnn", STOCK, "every step", 0.3, "stock", 0.15, on="chief"),
    Contender("cnn", DDP, "every step", 0.5, "ddp", 0.25, on="host"),
    Contender("cnn", _FIT, "one process", None, "fit", 0.35, 32),
    Contender("cnn", _FIT_XLA, "one process", 0.1, "fit", 0.35, 32, xla=True),
    Contender("cnn", LIMIT, "one process", 0.4, "limit", 0.1, 32),
)
