"""The subcommands of ``tfrig``. Each reads its flags, calls the Python API and prints.

The help needs only their signatures. So each imports what it calls when it is run, and the top of this file imports
nothing slow.

A subcommand's docstring is its --help and its section in docs/reference/commands.md: run `make docs` after an edit.
"""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from tfrig.cli import colour, completion
from tfrig.cli.flags import (
    Cpus,
    FailOn,
    File,
    Gpus,
    Json,
    ProjectName,
    Ps,
    ScriptArguments,
    ScriptFile,
    Workers,
    as_keywords,
    takes_flags,
)
from tfrig.common.cpuset import format_cpus
from tfrig.common.errors import InputError
from tfrig.common.text import UNKNOWN, table
from tfrig.host.console import say_if_slow
from tfrig.options import NOT_FOR_SWEEP, RunOptions, Section, SweepOptions, TrainOptions

if TYPE_CHECKING:
    from pydantic import BaseModel

    from tfrig.cluster import Cluster, ClusterStatus
    from tfrig.doctor import Diagnosis
    from tfrig.run import Run

_NODE_NAMES = "a name from `tfrig status`, or a short one such as worker-2 or ps-1"


def up(
    workers: Workers = None,
    ps: Ps = None,
    cpus: Cpus = None,
    gpus: Gpus = None,
    project: ProjectName = None,
    file: File = None,
) -> None:
    """Start the cluster, or resize it.

    Builds the images if needed, starts the nodes, pins each to its CPUs, and waits until all are ready. The nodes are
    the parameter servers (ps), the workers, and the trainer, which coordinates training and runs a script's chief.
    You can change the number of workers during `tfrig train`.

    Examples:
        # Start one parameter server and two workers
        tfrig up
        # Run four workers on CPUs 0 to 7
        tfrig up --workers 4 --cpuset-cpus 0-7
    """
    cluster = _cluster(project, file=file, workers=workers, ps=ps, cpus=cpus, gpus=gpus)
    cluster.up()
    print(_status_text(cluster.status()))


@takes_flags(TrainOptions)
def train(
    *,
    workers: Workers = None,
    ps: Ps = None,
    cpus: Cpus = None,
    gpus: Gpus = None,
    fail_on: FailOn = None,
    json: Json = False,
    project: ProjectName = None,
    file: File = None,
    **flags: Any,
) -> None:
    """Train a built-in model, or your own Keras model.

    tfrig supplies the distributed training loop, and starts the cluster if it is down. The trained model, checkpoints
    and an HTML report are saved in a new folder under runs/. Ctrl-C saves a checkpoint and stops.

    Examples:
        # Train a small network on MNIST
        tfrig train
        # Train your own model synchronously on four workers
        tfrig train --model examples/model.py --mode sync --workers 4
        # Predict a column of a CSV file
        tfrig train --data passengers.csv --label Survived
    """
    from tfrig.cli.follow import follow

    cluster = _cluster(project, file=file, workers=workers, ps=ps, cpus=cpus, gpus=gpus)
    fatal_codes = _finding_codes(fail_on, "train")
    with _json_output(json) as emit:
        started = cluster.train(**as_keywords(TrainOptions, flags))
        emit(follow(started, stop_signals(), with_bar=True))
    raise Exit(_exit_status(started, fatal_codes))


@takes_flags(RunOptions)
def run(
    script: ScriptFile = None,
    arguments: ScriptArguments = None,
    *,
    workers: Workers = None,
    ps: Ps = None,
    cpus: Cpus = None,
    gpus: Gpus = None,
    fail_on: FailOn = None,
    json: Json = False,
    project: ProjectName = None,
    file: File = None,
    **flags: Any,
) -> None:
    """Run and profile your own distributed TensorFlow script.

    The script runs unmodified, and each task gets its own TF_CONFIG. At the end, tfrig prints the training speed and
    any findings: problems that it detected, each with a suggested fix. The cluster is started if it is down.

    Examples:
        # Run a ParameterServerStrategy script
        tfrig run examples/parameter_server.py
        # Run a MultiWorkerMirroredStrategy script, with arguments
        tfrig run --on workers train.py -- --batch-size 128
        # Run a module of your project, with its requirements
        tfrig run -w . --requirements requirements.txt -m shop.train
    """
    from tfrig.cli.follow import follow

    cluster = _cluster(project, file=file, workers=workers, ps=ps, cpus=cpus, gpus=gpus)
    fatal_codes = _finding_codes(fail_on, "run")
    with _json_output(json) as emit:
        keywords = as_keywords(RunOptions, flags)
        started = cluster.run(script, *(arguments or ()), fail_on_hang="hang" in fatal_codes, **keywords)
        emit(follow(started, stop_signals(), with_bar=False))
    raise Exit(_exit_status(started, fatal_codes))


@takes_flags(RunOptions)
def check(
    script: ScriptFile = None,
    arguments: ScriptArguments = None,
    *,
    workers: Workers = None,
    ps: Ps = None,
    cpus: Cpus = None,
    gpus: Gpus = None,
    fail_on: FailOn = None,
    json: Json = False,
    project: ProjectName = None,
    file: File = None,
    **flags: Any,
) -> None:
    """Test whether a script trains correctly on several workers.

    Looks for bugs that raise no error: workers that read the same data, replicas that diverge, a wrongly scaled loss,
    an incomplete restore, and weights that are reinitialized. By default the script is stopped 30 s after its first
    step. Exits with status 1 if a check fails or none could be made.

    Examples:
        # Find the wrongly scaled loss in an example
        tfrig check --on workers examples/mean_loss.py
    """
    from tfrig.cli.follow import follow
    from tfrig.report.checklist import is_correct

    cluster = _cluster(project, file=file, workers=workers, ps=ps, cpus=cpus, gpus=gpus)
    fatal_codes = _finding_codes(fail_on, "check")
    with _json_output(json) as emit:
        started = cluster.check(script, *(arguments or ()), **as_keywords(RunOptions, flags))
        result = follow(started, stop_signals(), with_bar=False)
        emit(result)
    raise Exit(_exit_status(started, fatal_codes) or int(not is_correct(result)))


@takes_flags(SweepOptions, hidden=NOT_FOR_SWEEP)
def sweep(
    script: Annotated[
        str | None, Argument(metavar="[SCRIPT]", help="Your Python script. Omit it with -m or --model.")
    ] = None,
    arguments: ScriptArguments = None,
    *,
    workers: Annotated[
        str, Option(metavar="LIST", help="The worker counts to try.", rich_help_panel=Section.CLUSTER)
    ] = "1,2,4,8",
    ps: Annotated[
        str | None,
        Option(
            metavar="LIST",
            help="The parameter server counts to try. [default: the cluster's count]",
            rich_help_panel=Section.CLUSTER,
        ),
    ] = None,
    cpus: Cpus = None,
    gpus: Gpus = None,
    json: Json = False,
    project: ProjectName = None,
    file: File = None,
    **flags: Any,
) -> None:
    """Measure and forecast how training scales with more workers.

    Runs a script, or a --model, briefly at each cluster size and reports the speed-up and efficiency. Sizes that are
    too large for this machine are forecast. The script options apply to a script, and the training and data options to
    a model.

    Examples:
        # Compare 1, 2, 4 and 8 workers
        tfrig sweep --on workers train.py
        # See how a built-in model scales on a 1 Gbit/s network
        tfrig sweep --model cnn --workers 1,2,16 --link 1gbit
    """
    from tfrig.report.sweep_table import sweep_text

    cluster = _cluster(project, file=file, cpus=cpus, gpus=gpus)
    worker_counts = _counts("--workers", workers)
    ps_counts = None if ps is None else _counts("--ps", ps)
    with _json_output(json) as emit:
        swept = cluster.sweep(
            script, *(arguments or ()), workers=worker_counts, ps=ps_counts, **as_keywords(SweepOptions, flags)
        )
        print(f"The plot is in {os.path.relpath(swept.report)}.\n")
        print(colour.sweep(sweep_text(swept), swept.recommendation))
        emit(swept)
    if swept.failure:
        colour.say_error(swept.failure)
        raise Exit(1)


def report(
    names: Annotated[
        list[str] | None,
        Argument(
            metavar="[RUN...]",
            help="A run's id or a unique part of it, its folder, or latest. [default: latest]",
            autocompletion=completion.run_ids,
        ),
    ] = None,
    json: Json = False,
    project: ProjectName = None,
    file: File = None,
) -> None:
    """Show a saved run's results, or compare several runs.

    Prints the summary and findings, and writes the HTML report again. The cluster does not need to be up.

    Examples:
        # Show the latest run
        tfrig report
        # Compare an earlier run, whose id ends in 3f9a, with the latest
        tfrig report 3f9a latest
    """
    from tfrig.report.summary import comparison
    from tfrig.runs.explain import report_runs

    with _json_output(json) as emit:
        with say_if_slow("Writing the report."):
            written = report_runs(Path("runs"), names or ())
        is_comparison = len(written.runs) > 1
        if is_comparison:
            named_runs = [(result.id, result) for result in written.runs]
            print(colour.table(comparison(named_runs, with_differences=True)))
        else:
            print(colour.ending(written.ending, written.runs[0]), end="")
        print(f"The report is {os.path.relpath(written.report)}.")
        emit(written if is_comparison else written.runs[0])


def runs(json: Json = False, project: ProjectName = None, file: File = None) -> None:
    """List the saved runs, newest first.

    Any unique part of a run's id identifies it to `tfrig report` and `tfrig train --resume`.
    """
    from pydantic import RootModel

    from tfrig.common.result import Result
    from tfrig.runs.listing import runs_table

    with _json_output(json) as emit:
        results = _cluster(project, file=file).runs()
        emit(RootModel[list[Result]](results))
        if not json:
            no_runs = "There are no saved runs in runs/. Start one with `tfrig train`."
            print(colour.table(runs_table(results)) if results else no_runs)


def top(project: ProjectName = None, file: File = None) -> None:
    """Watch each node's CPU, memory and network use during a run.

    Run it in a second terminal, and press Ctrl-C to quit. If its output is not a terminal, it prints the table once.
    """
    from tfrig.cli.top import show_top

    show_top(_cluster(project).name)


def stacks(json: Json = False, project: ProjectName = None, file: File = None) -> None:
    """Print each node's Python stack, to see where a script hangs.

    Run it in a second terminal while `tfrig run` is running. Nodes with identical stacks are grouped.
    """
    from tfrig.report.summary import stacks_text

    with _json_output(json) as emit:
        snapshot = _cluster(project, file=file).stacks()
        emit(snapshot)
        if not json:
            print(stacks_text(snapshot))


def shell(
    words: Annotated[
        list[str] | None,
        Argument(
            metavar="[NODE] [-- COMMAND]",
            help=f"NODE is {_NODE_NAMES}. [default: the first node that runs the script, or else the first worker]",
        ),
    ] = None,
    project: ProjectName = None,
    file: File = None,
) -> None:
    """Open a shell, or run a command, on a node.

    During a run, the shell has that run's environment variables and working directory. Exits with the command's status.

    Examples:
        # Open a shell on the second worker
        tfrig shell worker-2
        # Run one command there
        tfrig shell worker-2 -- ls /code
    """
    # The parser drops the --, so only the raw arguments show where the command starts.
    command = sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []
    words = words or []
    before_command = words[: len(words) - len(command)]
    node = before_command[0] if before_command else ""
    if extra := before_command[1:]:
        raise InputError(f"Put -- before the command, as in: tfrig shell {node} -- {' '.join(extra + command)}")
    raise Exit(_cluster(project, file=file).shell(node or None, *command))


def status(json: Json = False, project: ProjectName = None, file: File = None) -> None:
    """Show each node's role, gRPC target, CPUs, GPU and health."""
    with _json_output(json) as emit:
        state = _cluster(project, file=file).status()
        emit(state)
        if not json:
            print(_status_text(state))


def logs(
    node: Annotated[str | None, Argument(metavar="[NODE]", help=f"Show only this node: {_NODE_NAMES}.")] = None,
    project: ProjectName = None,
    file: File = None,
) -> None:
    """Print the logs of the parameter servers and workers."""
    cluster = _cluster(project, file=file)
    by_node = cluster.logs(node)
    for name, log in by_node.items():
        for line in log.splitlines():
            print(f"{name} | {line}")
    if not by_node:
        print(f"The cluster {cluster.name} is down. The logs of past runs are in runs/ID/logs.")


def down(project: ProjectName = None, file: File = None) -> None:
    """Stop and remove the cluster.

    A run in progress saves its results first. The runs in runs/ are kept.
    """
    cluster = _cluster(project, file=file)
    with say_if_slow(f"Removing the cluster {cluster.name}."):
        was_up = cluster.down()
    print(f"The cluster {cluster.name} is {'removed' if was_up else 'down already'}.")


def doctor(json: Json = False, project: ProjectName = None, file: File = None) -> None:
    """Check that this machine can run tfrig.

    Checks Docker, Compose, CPUs, GPUs, memory, disk space and Python, and says how to fix each problem. It builds and
    downloads nothing. Exits with status 1 if a check fails.
    """
    from tfrig.doctor import diagnose

    with _json_output(json) as emit:
        with say_if_slow("Checking this machine."):
            diagnosis = diagnose(project, file)
        emit(diagnosis)
        if not json:
            print(_diagnosis_text(diagnosis))
    raise Exit(0 if diagnosis.ok else 1)


def fault(
    kind: Annotated[
        str,
        Argument(
            metavar="KIND",
            help="kill, pause, disconnect (from the network), slow (to a third of a CPU), or clear to undo them all.",
            autocompletion=completion.fault_kinds,
        ),
    ],
    node: Annotated[str, Argument(metavar="NODE", help=f"The node: {_NODE_NAMES}.")],
    project: ProjectName = None,
    file: File = None,
) -> None:
    """Inject a failure into a node, or undo it.

    Use it during a run to test how training recovers.

    Examples:
        # Kill a worker, and then bring it back
        tfrig fault kill worker-2
        tfrig fault clear worker-2
    """
    print(_cluster(project, file=file).fault(kind, node))


def server(
    cluster_spec: Annotated[
        str | None,
        Option(
            "--cluster_spec",
            "--cluster-spec",
            metavar="SPEC",
            help="The whole cluster: JSON, a file, or 'worker|a:2500;b:2500,ps|c:2222'.",
        ),
    ] = None,
    job_name: Annotated[
        str | None, Option("--job_name", "--job-name", metavar="JOB", help="This server's job, such as worker or ps.")
    ] = None,
    task_id: Annotated[
        str | None,
        Option(
            "--task_id", "--task-id", "--task_index", metavar="N", help="This server's index within its job, from 0."
        ),
    ] = None,
    allow: Annotated[
        list[str] | None,
        Option(
            "--allow",
            metavar="CIDR",
            help="Also accept connections from this address or network, which can then run code here. Repeatable.",
        ),
    ] = None,
    project: ProjectName = None,
    file: File = None,
) -> None:
    """Start one TensorFlow server of a multi-machine cluster.

    Run it on each machine, then pass the same spec to `tfrig train` or `tfrig run` as --cluster-spec. Without flags, it
    reads the cluster and its own task from TF_CONFIG. Set TFRIG_AGENT_SECRET to the same value on every machine.

    Examples:
        # On machine a, start the first worker
        tfrig server --cluster_spec 'worker|a:2500;b:2500,ps|c:2222' \\
            --job_name worker --task_id 0
    """
    from tfrig.runtimes.remote import serve

    serve(cluster_spec, job_name, task_id, allow or ())


def lab(
    name: Annotated[
        str | None,
        Argument(metavar="[NAME]", help="The lab to run. Omit it to list them.", autocompletion=completion.lab_names),
    ] = None,
    json: Json = False,
    project: ProjectName = None,
    file: File = None,
) -> None:
    """Reproduce a common distributed training problem, then fix it.

    Each lab is a guided experiment that runs on a temporary cluster.

    Examples:
        # List the labs
        tfrig lab
        # See why only one of three nodes does any work
        tfrig lab placement
    """
    from tfrig.labs import list_labs, run_lab

    with _json_output(json) as emit:
        if name is None:
            print(colour.table(table(("lab", "question"), list(list_labs().root.items()), left=2)))
            emit(list_labs())
            return
        outcome = run_lab(name, Path("runs"))
        emit(outcome)
    raise Exit(1 if outcome.status == "failed" else 0)


def bench(
    everything: Annotated[
        bool,
        Option(
            "--all", help="Also measure cnn, every baseline, and tfrig's overhead on large jobs. Takes up to 2 hours."
        ),
    ] = False,
    json: Json = False,
    project: ProjectName = None,
    file: File = None,
) -> None:
    """Benchmark tfrig against Keras fit and tf.distribute.

    Runs on a temporary cluster, and takes about 10 minutes.
    """
    from tfrig.bench import run_benchmark

    with _json_output(json) as emit:
        benchmark = run_benchmark(Path("runs"), everything)
        print(benchmark.text())
        emit(benchmark)
    raise Exit(1 if benchmark.failures else 0)


#: The subcommands under their headings, in the order of the help.
COMMANDS: dict[str, tuple[Callable[..., None], ...]] = {
    "Manage the cluster": (up, down, status, logs, doctor),
    "Train and analyze": (train, run, check, sweep, runs, report),
    "Debug a run": (top, stacks, shell, fault),
    "Other commands": (server, lab, bench),
}


def stop_signals() -> list[signal.Signals]:
    """Return the signals that stop a command as Ctrl-C does. SIGINT is one even for a shell's background job."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as it is under nohup
        numbers.append(signal.SIGHUP)
    return numbers


def _cluster(project: str | None, **arguments: Any) -> "Cluster":
    from tfrig.cluster import Cluster

    return Cluster(project, **arguments)


@contextmanager
def _json_output(enabled: bool) -> Iterator[Callable[["BaseModel"], None]]:
    """Yield a function that prints the command's document. With --json, nothing else reaches standard output."""
    stdout = sys.stdout

    def emit(document: "BaseModel") -> None:
        if enabled:
            print(document.model_dump_json(indent=2), file=stdout, flush=True)

    with redirect_stdout(sys.stderr if enabled else stdout):
        yield emit


def _counts(flag: str, text: str) -> list[int]:
    try:
        return [int(count) for count in text.split(",")]
    except ValueError:
        raise InputError(f"{flag} is {text!r}, but must be a list of numbers, such as {flag} 1,2,4.") from None


def _finding_codes(fail_on: list[str] | None, command: str) -> set[str]:
    """Return the codes that --fail-on names. Each flag may hold several, with commas between."""
    if not fail_on:
        return set()
    from tfrig.findings import CODES, CODES_OF_COMMAND

    codes = {code.strip() for flag in fail_on for code in flag.split(",")}
    looked_for = CODES_OF_COMMAND[command]
    if unknown := codes - {"any", *CODES}:
        choices = ", ".join(code for code in CODES if code in looked_for)
        raise InputError(f"--fail-on names {min(unknown)!r}, which is no finding. Choose among any, {choices}.")
    if impossible := codes - {"any", *looked_for}:
        code = min(impossible)
        other = "check" if code in CODES_OF_COMMAND["check"] else "run"
        raise InputError(f"`tfrig {command}` does not look for {code}, so it could never fail. Use `tfrig {other}`.")
    return looked_for if "any" in codes else codes


def _exit_status(ended: "Run", fatal_codes: set[str]) -> int:
    from tfrig.run import exit_status

    result = ended.wait(0)
    found = fatal_codes & {finding.code for finding in result.findings}
    if result.status == "finished" and found:
        colour.say_error(f"Failing because of --fail-on: {', '.join(sorted(found))}.")
        return 1
    return exit_status(ended)


def _diagnosis_text(diagnosis: "Diagnosis") -> str:
    rows = []
    for check in diagnosis.checks:
        rows.append([check.name, check.status, check.found])
        if check.advice:
            rows.append(["", "", check.advice])
    if diagnosis.ok:
        verdict = f"This machine can run tfrig, on the {diagnosis.runtime} runtime."
    elif diagnosis.runtime:
        verdict = "`tfrig up` will not work here yet, but `tfrig train` and `tfrig run` will, using local processes."
    else:
        verdict = "This machine cannot run tfrig yet. Fix the failed checks above."
    text = table(("check", "result", "found, and what to change"), rows, left=3)
    text = colour.table(text, {"ok": colour.GOOD, "warning": colour.WARNING, "failed": colour.BAD})
    return f"{text}\n\n{colour.paint(verdict, colour.GOOD if diagnosis.ok else colour.BAD)}"


def _status_text(state: "ClusterStatus") -> str:
    if not state.nodes:
        return f"The cluster {state.project} is down. Start it with `tfrig up`."
    rows = []
    for node in state.nodes:
        cpus = format_cpus(node.cpus or ()) or UNKNOWN
        gpu = (node.gpu or UNKNOWN)[:12]  # the start of a UUID is enough to find it in `nvidia-smi -L`
        rows.append([node.name, node.role, node.target, cpus, gpu, node.health])
    health_colours = {node.health: colour.GOOD if node.health == "healthy" else colour.BAD for node in state.nodes}
    text = table(("node", "role", "target", "CPUs", "GPU", "health"), rows, left=6)
    text = colour.table(text, health_colours)
    if state.run:
        text += f"\nRun {state.run} is in progress."
    return text
