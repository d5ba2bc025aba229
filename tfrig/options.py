"""The options of a run. Each is declared once here, as both a keyword of ``Cluster`` and a flag of the command.

To add one, add a line to TrainOptions or RunOptions, and read it from ``options`` in tfrig/plan. If the trainer is what
uses it, give TrainSettings or Script in tfrig/common/job.py a field of the same name, and the value is copied there.
"""

import inspect
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from enum import StrEnum
from typing import Annotated, Any, NamedTuple, TypedDict, TypeVar, cast, get_args, get_type_hints

from tfrig.common.errors import InputError
from tfrig.host.paths import StrPath

Options = TypeVar("Options", bound=Mapping[str, Any])
Function = TypeVar("Function", bound=Callable[..., Any])


class Section(StrEnum):
    """A heading under which --help lists flags. The headings are shown in this order."""

    SCRIPT = "Script options"
    ENVIRONMENT = "Files, packages and environment"
    TRAINING = "Training options"
    DATA = "Data options"
    CLUSTER = "Cluster options"
    OUTPUT = "Output options"
    GENERAL = "General options"


class Flag(NamedTuple):
    """An option's help text and default, and how the command line spells it."""

    #: The type that the command line parses: bool for a switch, list[str] for a flag that can be repeated, and None
    #: for an option that only Python has.
    parsed_as: Any
    section: Section
    help: str
    #: The value's name in the help. Shell completion offers the words of one that is written like async|sync.
    metavar: str | None = None
    #: The flag's spellings, if they are not just the keyword with dashes.
    names: tuple[str, ...] = ()
    default: Any = None
    #: Turns the parsed value into the keyword's, where they differ.
    convert: Callable[[Any], Any] | None = None

    def spelling(self, keyword: str) -> str:
        """Return the flag as the command line has it."""
        return self.names[0] if self.names else "--" + keyword.replace("_", "-")


def parse_variable(text: str) -> tuple[str, str]:
    """Parse NAME=VALUE. NAME alone takes its value from this process's environment."""
    name, equals, value = text.partition("=")
    if not name:
        raise InputError("-e names no variable. Write -e NAME=VALUE.")
    if equals:
        return name, value
    if name not in os.environ:
        raise InputError(f"-e {name} has no value, and is not set here. Write -e {name}=VALUE.")
    return name, os.environ[name]


Link = Annotated[
    str | None,
    Flag(
        str,
        Section.CLUSTER,
        "Emulate a real network: limit each node's bandwidth and add one-way latency, such as 1gbit or 10gbit,0.5ms. "
        "Needs Docker.",
        "RATE[,DELAY]",
    ),
]
Spec = Annotated[
    StrPath | None,
    Flag(
        str,
        Section.CLUSTER,
        "Use servers that you started with `tfrig server`. SPEC is JSON, a file, or 'worker|a:2500;b:2500,ps|c:2222'.",
        "SPEC",
    ),
]
Columns = str | int | Sequence[str | int] | None


class TrainOptions(TypedDict, total=False):
    """The options of `tfrig train`. None stands for a resumed run's value, or else the default of TrainSettings."""

    model: Annotated[
        StrPath | None,
        Flag(
            str,
            Section.TRAINING,
            "A built-in model (softmax, mlp or cnn), or a Python file that defines build_model(). "
            "[default for train: mlp]",
            "NAME|FILE",
        ),
    ]
    data: Annotated[
        StrPath | None,
        Flag(
            str,
            Section.DATA,
            "A CSV, Parquet or .npz file, or a folder of images or IDX files. [default: $TFRIG_DATA, or else MNIST]",
            "PATH",
        ),
    ]
    label: Annotated[
        str | int | None,
        Flag(str, Section.DATA, "The table column to predict, by name or by number (the first is 1).", "COLUMN"),
    ]
    task: Annotated[
        str | None,
        Flag(
            str,
            Section.DATA,
            "Whether a numeric label is a class or a quantity to predict.",
            "classification|regression",
        ),
    ]
    drop: Annotated[Columns, Flag(list[str], Section.DATA, "Ignore this table column. Repeatable.", "COLUMN")]
    categorical: Annotated[
        Columns,
        Flag(list[str], Section.DATA, "Treat this column as categories, even if it is numeric. Repeatable.", "COLUMN"),
    ]
    missing: Annotated[
        str | float | Sequence[str | float] | None,
        Flag(list[str], Section.DATA, "Treat this value in a table as missing, such as -999. Repeatable.", "VALUE"),
    ]
    validation_split: Annotated[
        float | None,
        Flag(
            float,
            Section.DATA,
            "Hold out this fraction of the training data, and validate on it after each epoch.",
            "FRACTION",
        ),
    ]
    epochs: Annotated[
        float | None,
        Flag(float, Section.TRAINING, "Passes over the data, such as 3 or 0.5. [default: set by the model]", "N"),
    ]
    worker_batch_size: Annotated[
        int | None, Flag(int, Section.TRAINING, "The batch size on each worker. [default: 64]", "N")
    ]
    learning_rate: Annotated[
        float | None,
        Flag(float, Section.TRAINING, "The optimizer's learning rate. [default: set by the model]", "RATE"),
    ]
    seed: Annotated[
        int | None,
        Flag(int, Section.TRAINING, "The random seed for initial weights, shuffling and dropout. [default: 0]", "N"),
    ]
    mode: Annotated[
        str | None,
        Flag(
            str,
            Section.TRAINING,
            "async applies each worker's update as it arrives. sync waits for all workers and averages their updates. "
            "[default: async]",
            "async|sync",
        ),
    ]
    local_steps: Annotated[
        int | str | None,
        Flag(
            str,
            Section.TRAINING,
            "How many steps a worker takes before it sends its update (local SGD). 1 with --merge average is classic "
            "parameter-server training. [default: auto]",
            "N|auto",
        ),
    ]
    merge: Annotated[
        str | None,
        Flag(
            str,
            Section.TRAINING,
            "How workers' updates are combined. average is their plain mean. auto adds Nesterov momentum to it, so "
            "that more workers do not need more epochs. [default: auto]",
            "auto|average",
        ),
    ]
    resume: Annotated[
        StrPath | None,
        Flag(str, Section.TRAINING, "Resume from a run's last checkpoint. RUN is its id, its folder or latest.", "RUN"),
    ]
    link: Link
    cluster_spec: Spec


class RunOptions(TypedDict, total=False):
    """The options of `tfrig run` and `tfrig check`."""

    module: Annotated[
        str | None,
        Flag(str, Section.SCRIPT, "Run a module instead of a file, like python -m.", "MODULE", ("--module", "-m")),
    ]
    workdir: Annotated[
        StrPath | None,
        Flag(
            str,
            Section.ENVIRONMENT,
            "Run in this folder on every node, with write access. [default: cwd/ in the run's folder]",
            "DIR",
            ("--workdir", "-w"),
        ),
    ]
    on: Annotated[
        str,
        Flag(
            str,
            Section.SCRIPT,
            "Which tasks run the script: chief for ParameterServerStrategy, workers for MultiWorkerMirroredStrategy, "
            "all for a script that starts its own servers, or single for one process without TF_CONFIG.",
            "chief|workers|all|single",
            default="chief",
        ),
    ]
    evaluator: Annotated[
        bool,
        Flag(
            bool,
            Section.SCRIPT,
            "Also run the script as an evaluator task, and wait for its last evaluation.",
            default=False,
        ),
    ]
    show: Annotated[
        str | None, Flag(str, Section.OUTPUT, "Show only this node's output, such as worker-2 or chief.", "NODE")
    ]
    keras: Annotated[
        int, Flag(int, Section.SCRIPT, "The Keras version behind tf.keras. 2 selects tf_keras.", "2|3", default=3)
    ]
    env: Annotated[
        Mapping[str, str] | None,
        Flag(
            list[str],
            Section.ENVIRONMENT,
            "Set an environment variable on every node. NAME alone passes on your shell's value. Repeatable.",
            "NAME[=VALUE]",
            ("--env", "-e"),
            convert=lambda texts: dict(map(parse_variable, texts)),
        ),
    ]
    volumes: Annotated[
        Sequence[str],
        Flag(
            list[str],
            Section.ENVIRONMENT,
            "Mount a file or folder on every node, by default writable and at the same path. Repeatable.",
            "SOURCE[:TARGET][:ro]",
            ("--volume", "-v"),
            default=(),
        ),
    ]
    requirements: Annotated[
        StrPath | None,
        Flag(
            str,
            Section.ENVIRONMENT,
            "Install the packages in this pip requirements file. It may name another TensorFlow version.",
            "FILE",
        ),
    ]
    image: Annotated[str | None, Flag(str, Section.ENVIRONMENT, "Run every node on your own container image.", "IMAGE")]
    online: Annotated[
        bool,
        Flag(
            bool,
            Section.ENVIRONMENT,
            "Give the nodes internet access, and cache the datasets that they download. Other users of this machine "
            "can reach the nodes during the run.",
            default=False,
        ),
    ]
    restarts: Annotated[
        int, Flag(int, Section.SCRIPT, "If a task fails, restart all tasks, up to N times.", "N", default=0)
    ]
    timeout_seconds: Annotated[
        float | None,
        Flag(float, Section.SCRIPT, "Fail the run if the script takes longer than this.", "SECONDS", ("--timeout",)),
    ]
    stop_after_seconds: Annotated[
        float | None,
        Flag(
            float,
            Section.SCRIPT,
            "Stop this long after the first training step, and count the run as a success. "
            "[default: no limit for run, 30 for check, 10 for sweep]",
            "SECONDS",
            ("--stop-after",),
        ),
    ]
    profile: Annotated[
        bool,
        Flag(
            bool,
            Section.OUTPUT,
            "Turn off the profiler: no step counts, stack samples or op traces.",
            names=("--no-profile",),
            default=True,
            convert=operator.not_,
        ),
    ]
    fail_on_hang: Annotated[
        bool, Flag(None, Section.OUTPUT, "End the run if it hangs, like --fail-on hang.", default=False)
    ]
    link: Link
    cluster_spec: Spec


class SweepOptions(RunOptions, TrainOptions, total=False):
    """The options of `tfrig sweep`: those of `run` for a script, and those of `train` with a model."""


#: The options of `run` and `train` that a sweep refuses.
NOT_FOR_SWEEP = frozenset({"cluster_spec", "resume", "profile", "show", "evaluator"})


def declared(options_type: type) -> dict[str, Flag]:
    """Return the Flag of each option, by its keyword."""
    hints = get_type_hints(options_type, include_extras=True)
    return {keyword: get_args(hint)[1] for keyword, hint in hints.items()}


def with_defaults(options_type: type[Options], given: Mapping[str, Any], caller: str) -> Options:
    """Return every option, with its default if it was not given. Raise TypeError for an unknown one, as a call does."""
    defaults = {keyword: flag.default for keyword, flag in declared(options_type).items()}
    for keyword in given:
        if keyword not in defaults:
            raise TypeError(f"{caller}() got an unexpected keyword argument {keyword!r}")
    return cast(Options, {**defaults, **given})


def documents_options(options_type: type) -> Callable[[Function], Function]:
    """Make help() and inspect.signature() show each option in place of a method's ``**options``."""

    def decorate(method: Function) -> Function:
        types = get_type_hints(options_type)
        keywords = []
        lines = [inspect.getdoc(method) or "", ""]
        for keyword, flag in declared(options_type).items():
            keywords.append(keyword_parameter(keyword, types[keyword], flag.default))
            spelling = f" ({flag.names[0]})" if flag.names else ""
            lines.append(f"{keyword}{spelling}: {flag.help}")
        spell_out_keywords(method, keywords)
        method.__doc__ = "\n".join(lines)
        return method

    return decorate


def keyword_parameter(name: str, annotation: Any, default: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default)


def spell_out_keywords(function: Any, keywords: Sequence[inspect.Parameter]) -> None:
    """Replace ``**keywords`` in the function's signature with these, placed before its own keyword-only parameters."""
    signature = inspect.signature(function)
    parameters = signature.parameters.values()
    positional = [one for one in parameters if one.kind in (one.POSITIONAL_OR_KEYWORD, one.VAR_POSITIONAL)]
    keyword_only = [one for one in parameters if one.kind == one.KEYWORD_ONLY]
    function.__signature__ = signature.replace(parameters=[*positional, *keywords, *keyword_only])
