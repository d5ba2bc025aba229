"""The Python API's entry point: a cluster, and starting runs on it.

Some imports are made late, since `tfrig status` and the like need none of them: the training plan and the sweep, which
bring NumPy, and the runtime for --cluster-spec.
"""

import logging
import os
import secrets
import shutil
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack, cast

from pydantic import BaseModel

from tfrig.common.cluster_spec import as_strings
from tfrig.common.errors import InputError, TfrigError, Unavailable, check_range
from tfrig.common.job import POSITIVE, Job, Nodes, Timeouts
from tfrig.common.network_link import Link, parse_link
from tfrig.common.node_names import match_node
from tfrig.common.result import Result
from tfrig.common.run_folder import RunFolder, write_json
from tfrig.common.stacks import Snapshot
from tfrig.host.console import say, say_if_slow
from tfrig.host.machine_checks import check_system
from tfrig.host.paths import StrPath, given, real_path, require_utf8
from tfrig.host.project import Project
from tfrig.options import (
    NOT_FOR_SWEEP,
    RunOptions,
    SweepOptions,
    TrainOptions,
    declared,
    documents_options,
    with_defaults,
)
from tfrig.plan.compose_file import PACKAGED, find_compose_file, read_compose_file
from tfrig.plan.request import Plan, Shape
from tfrig.plan.script_plan import ScriptPlan
from tfrig.plan.server_plan import read_spec
from tfrig.run import Run
from tfrig.runs.folders import RunLog, create_run, find_run, name_run
from tfrig.runtimes.choice import mention_remote, runtime_for_cluster, runtime_for_run
from tfrig.runtimes.contract import NodeStatus, Runtime
from tfrig.runtimes.inspection import read_stacks

if TYPE_CHECKING:
    from tfrig.findings.speedup import Sweep

log = logging.getLogger(__name__)

CHECK_SECONDS = 30.0


class ClusterStatus(BaseModel):
    project: str
    run: str | None  # the id of the run that is going on
    nodes: list[NodeStatus]


class Cluster:
    """A cluster by name. Making this object starts nothing.

    The arguments are those of the command line: ``project`` is -p, ``file`` is -f and ``cpus`` is --cpuset-cpus.
    ``runs`` is the folder for the runs' folders. Wrong input and failures to start raise TfrigError.
    ``up``, ``down``, ``status``, ``logs``, ``fault`` and ``shell`` need Docker or Kubernetes.
    """

    def __init__(
        self,
        project: str | None = None,
        *,
        file: StrPath | None = None,
        runs: StrPath = "runs",
        workers: int | None = None,
        ps: int | None = None,
        cpus: str | None = None,
        gpus: str | None = None,
    ) -> None:
        check_system()
        self._project = Project(project)
        self._file = find_compose_file(given("-f", file))
        self._runs = real_path(Path(runs))
        self._shape = Shape(workers, ps, cpus, gpus)
        if gpus is not None and not gpus.strip():
            say("--gpus is empty, so it counts as left out.")
        self._latest_run: Run | None = None
        self._has_changed_nodes = False  # other than by a run

    @property
    def name(self) -> str:
        return self._project.name

    def up(self, *, workers: int | None = None, ps: int | None = None) -> None:
        """Start or resize the nodes, also during a run, and wait until each answers."""
        self._shape = replace(
            self._shape,
            workers=self._shape.workers if workers is None else workers,
            ps=self._shape.ps if ps is None else ps,
        )
        self._runtime().up(self._shape, self._runs)

    def down(self) -> bool:
        """Remove the nodes, and return whether there were any. A run going on saves first."""
        mention_remote(self._project)
        return self._runtime().down()

    def status(self) -> ClusterStatus:
        """Return what ``tfrig status --json`` prints, as attributes."""
        mention_remote(self._project)
        nodes = self._runtime().status()
        run = self._project.active_run()
        return ClusterStatus(project=self.name, run=run.path.name if run else None, nodes=nodes)

    def logs(self, node: str | None = None) -> dict[str, str]:
        """Return what each node has logged, or only the one that is named, by its name."""
        logs = self._runtime().logs()
        if node is None:
            return logs
        name = match_node(list(logs), node, f"The cluster {self.name}")
        return {name: logs[name]}

    def runs(self) -> list[Result]:
        """Return the saved runs' results, newest first."""
        from tfrig.runs.listing import saved_runs

        return saved_runs(self._runs)

    def fault(self, kind: str, node: str) -> str:
        """Inject a fault (kill, pause, disconnect or slow) or clear all, and return a sentence on what was done."""
        self._has_changed_nodes = True
        return self._runtime().fault(kind, node)

    def stacks(self) -> Snapshot:
        """Return what ``tfrig stacks --json`` prints, as attributes: where each node of the run that is going on is."""
        with say_if_slow("Waiting for the nodes' stacks."):
            return read_stacks(self._project)

    def shell(self, node: str | None = None, *command: str) -> int:
        """Run a command or a shell on a node, with this process's standard streams, and return its exit status."""
        self._has_changed_nodes = True
        return self._runtime().shell(node, command)

    @documents_options(TrainOptions)
    def train(self, **options: Unpack[TrainOptions]) -> Run:
        """Start training, as ``tfrig train`` does with these flags, and return while it goes on.

        ``drop``, ``categorical`` and ``missing`` each take one value or a list.
        """
        return self._train(with_defaults(TrainOptions, options, "Cluster.train"), self._shape)

    def _train(self, options: TrainOptions, shape: Shape, *, quiet: bool = False) -> Run:
        from tfrig.plan.training_plan import named_settings, plan_training

        settings = named_settings(options)
        spec_runtime, link = _parse_network_options(options)
        resume = given("--resume", options["resume"])
        resumed_run = find_run(self._runs, resume) if resume else None
        return self._start(plan_training(settings, resumed_run), shape, spec_runtime, link, quiet)

    @documents_options(RunOptions)
    def run(self, script: StrPath | None = None, *arguments: str, **options: Unpack[RunOptions]) -> Run:
        """Start a script with the TF_CONFIG of this cluster, as ``tfrig run`` does, and return at once.

        With ``module``, every positional argument is the module's. ``profile=False`` is --no-profile.
        """
        options = with_defaults(RunOptions, options, "Cluster.run")
        plan = _plan_script(script, arguments, options)
        return self._start(plan, self._shape, *_parse_network_options(options), quiet=False)

    @documents_options(RunOptions)
    def check(self, script: StrPath | None = None, *arguments: str, **options: Unpack[RunOptions]) -> Run:
        """Start a script with probes of its correctness, as ``tfrig check`` does, and return at once.

        It is stopped 30 s after its first step, or after ``stop_after_seconds``, and also if it hangs.
        """
        options = with_defaults(RunOptions, options, "Cluster.check")
        if options["stop_after_seconds"] is None:
            options["stop_after_seconds"] = CHECK_SECONDS
        options["fail_on_hang"] = True
        plan = _plan_script(script, arguments, options, is_check=True)
        return self._start(plan, self._shape, *_parse_network_options(options), quiet=False)

    @documents_options(SweepOptions)
    def sweep(
        self,
        script: StrPath | None = None,
        *arguments: str,
        workers: Sequence[int] = (1, 2, 4, 8),
        ps: Sequence[int] | None = None,
        **options: Unpack[SweepOptions],
    ) -> "Sweep":
        """Measure a script, or a ``model``, at these sizes, and return what ``tfrig sweep --json`` prints.

        Sizes that this machine cannot hold are forecast. Afterwards the cluster has its earlier size, or is down again.
        """
        from tfrig.sweep import DEFAULT_SECONDS, Size, choose_sizes, run_sweep

        options = with_defaults(SweepOptions, options, "Cluster.sweep")
        is_script = _check_sweep_options(script, options)
        seconds = options["stop_after_seconds"] or DEFAULT_SECONDS
        train_options = cast(TrainOptions, {name: options.get(name) for name in declared(TrainOptions)})
        run_options = cast(RunOptions, {name: options.get(name) for name in declared(RunOptions)})
        run_options.update({"stop_after_seconds": seconds, "fail_on_hang": True})

        if options["on"] == "workers":
            if ps is not None:
                raise InputError("A script under --on workers has no ps. Leave out --ps.")
            ps = [0]
        if is_script:
            _plan_script(script, arguments, run_options)  # to refuse a mistake before anything starts

        runtime = runtime_for_run(self._project, self._file)
        roles = [node.role for node in runtime.status()] if runtime.has_lasting_nodes else []
        if ps is None:
            ps = [
                roles.count("ps")
                if roles and self._shape.ps is None
                else read_compose_file(self._file).counts(self._shape)[1]
            ]
        sizes = choose_sizes(workers, ps, runtime.worker_capacity(self._shape))
        if sizes.forecast_workers and not runtime.shapes_links:
            say("Forecasts need Docker's network counters, so only the sizes that fit on this machine are given.")
        largest = max(sizes.measured)

        def start(size: Size) -> Run:
            is_plain = size.workers == 0
            nodes = Size(1, largest.ps) if is_plain else size
            shape = replace(self._shape, workers=nodes.workers, ps=nodes.ps, cpus_as_among=largest)
            if is_script:
                own_options = run_options | {"on": "workers", "link": None} if is_plain else run_options
                plan = _plan_script(script, arguments, own_options, is_plain=is_plain)
                return self._start(plan, shape, *_parse_network_options(own_options), quiet=True)
            return self._train(train_options, shape, quiet=True)

        try:
            return run_sweep(sizes, start, seconds, tries_plain=is_script)
        finally:
            if runtime.has_lasting_nodes:
                self._restore_size(runtime, roles)

    def _restore_size(self, runtime: Runtime, roles: Sequence[str]) -> None:
        """Give the cluster nodes of these roles again, or remove it if it had none. Another's run is left alone."""
        try:
            if self._project.active_run() or not runtime.status():
                return
            say("Giving the cluster its earlier size." if roles else "Removing the cluster, which was down before.")
            if roles:
                runtime.up(
                    replace(self._shape, workers=roles.count("worker") or None, ps=roles.count("ps")), self._runs
                )
            else:
                runtime.down()
        except TfrigError as error:
            say(f"The cluster could not be given its earlier size. {error}")

    def _runtime(self) -> Runtime:
        return runtime_for_cluster(self._project, self._file)

    def _start(self, plan: Plan, shape: Shape, spec_runtime: Runtime | None, link: Link | None, quiet: bool) -> Run:
        """Get the nodes ready, make the run's folder and start the trainer. A failure leaves no folder and no lock."""
        require_utf8("The folder", self._runs)
        folder = name_run(self._runs)
        request = plan.request()
        if link and request.single:
            say("--link changes nothing under --on single: one process sends nothing to another node.")
        elif link:
            request = replace(request, link=link)

        with ExitStack() as until_run_ends, ExitStack() as unless_started:
            # The servers of a --cluster-spec keep out a second run themselves. A script takes the project's lock even
            # there, since that is how `tfrig stacks` finds it.
            takes_lock = request.runs_script or not spec_runtime
            if takes_lock:
                lock = self._project.claim(folder)
                until_run_ends.callback(lock.release)
            debug_log = until_run_ends.enter_context(RunLog())

            runtime = spec_runtime or runtime_for_run(self._project, self._file)
            if request.link and not runtime.shapes_links:
                raise InputError(
                    f"--link needs Docker, and this run's runtime is {runtime.name}, which cannot shape a network. "
                    "Leave it out, or run on Docker."
                )
            prepared = runtime.prepare(shape, request, folder)

            create_run(folder)
            unless_started.callback(shutil.rmtree, folder.path, ignore_errors=True)
            job = _new_job(folder, runtime, prepared.nodes, request.link)
            plan.lay_out(job, folder, prepared.node_paths)
            debug_log.write_to(folder.debug_log)
            folder.log(job.nodes.trainer_name).touch()
            folder.host_events.touch()

            trainer = prepared.open_trainer(job)
            unless_started.callback(trainer.finish)
            if takes_lock:
                write_json(self._project.trainer_endpoint, trainer.endpoint)
            self._latest_run = Run(job.result, folder, trainer, debug_log, until_run_ends.pop_all(), quiet=quiet)
            unless_started.pop_all()
            return self._latest_run


def _plan_script(
    script: StrPath | None,
    arguments: Sequence[str],
    options: RunOptions,
    *,
    is_plain: bool = False,
    is_check: bool = False,
) -> ScriptPlan:
    if options["module"] is not None and script is not None:
        arguments = (os.fspath(script), *arguments)
        script = None
    return ScriptPlan(script, arguments, options, is_plain=is_plain, is_check=is_check)


def _check_sweep_options(script: StrPath | None, options: SweepOptions) -> bool:
    """Return whether a script is to be swept, and not a model. Raise InputError for an option that does not apply."""
    is_script = script is not None or options["module"] is not None
    if not is_script and options["model"] is None:
        raise InputError("Name the script to sweep, a module with -m, or a model with --model.")
    applying = set(declared(RunOptions)) if is_script else {*declared(TrainOptions), "stop_after_seconds"}
    for name, flag in declared(SweepOptions).items():
        if name not in applying - NOT_FOR_SWEEP and options.get(name) != flag.default:
            subject = "a script" if is_script else "a model"
            raise InputError(f"{flag.spelling(name)} does not apply to a sweep of {subject}. Leave it out.")
    if options["on"] == "single":
        raise InputError("--on single has no workers to sweep. Leave it out: a sweep measures one process as well.")
    check_range("--stop-after", options["stop_after_seconds"], 3, POSITIVE[1], "A size needs 3 or more seconds.")
    return is_script


def _parse_network_options(options: TrainOptions | RunOptions) -> tuple[Runtime | None, Link | None]:
    """Return the runtime for --cluster-spec and the link for --link, each None if its option was left out."""
    spec_runtime = None
    if spec := given("--cluster-spec", options["cluster_spec"]):
        from tfrig.runtimes.remote import SpecRuntime

        spec_runtime = SpecRuntime(read_spec(spec))
    link = None if options["link"] is None else parse_link(options["link"])
    return spec_runtime, link


def _new_job(folder: RunFolder, runtime: Runtime, nodes: Nodes, link: Link | None) -> Job:
    """Return a job that describes the cluster, and does not yet say what to run on it."""
    nodes.timeouts = Timeouts.model_validate_json(os.environ.get("TFRIG_TEST_TIMEOUTS", "{}"))
    config: dict[str, Any] = {"workers": nodes.workers, "ps": nodes.ps}
    if nodes.spec:
        config["cluster_spec"] = as_strings(nodes.spec)
    if link:
        config["link"] = str(link)
    return Job(result=Result(id=folder.path.name, runtime=runtime.name, config=config), nodes=nodes)


class Scratch:
    """A temporary cluster for a test, a lab or the benchmark, which leaves the user's cluster untouched.

    It has its own name and its own copy of the Compose file. Leaving the ``with`` block removes all but the runs.
    """

    def __init__(self, purpose: str, runs: Path) -> None:
        self._project = Project(f"tfrig-{purpose}-{secrets.token_hex(2)}")
        self._project.mark_scratch()
        self.file = Path(shutil.copy(PACKAGED, self._project.state))
        self._runs = runs
        self._clusters: list[Cluster] = []

    def cluster(self, workers: int = 2, ps: int = 1, gpus: str | None = None, cpus: str | None = None) -> Cluster:
        """Return a handle on the cluster, which gives it this shape from its next run on."""
        cluster = Cluster(
            self._project.name, file=self.file, runs=self._runs, workers=workers, ps=ps, gpus=gpus, cpus=cpus
        )
        self._clusters.append(cluster)
        return cluster

    def command(self, *arguments: str) -> list[str]:
        """Return the command line that runs a tfrig command on this cluster."""
        return [sys.executable, "-m", "tfrig", "-p", self._project.name, "-f", str(self.file), *arguments]

    def reset(self) -> None:
        """Stop the handles' runs. Remove the nodes if a fault or a shell may have left something on them."""
        clusters, self._clusters = self._clusters, []
        for cluster in clusters:
            if cluster._latest_run:
                cluster._latest_run.stop()
        if any(cluster._has_changed_nodes for cluster in clusters):
            self._remove_nodes()

    def move_runs(self, folder: Path) -> None:
        """Empty the folder of runs into another. The nodes have it mounted, so it cannot be exchanged."""
        for path in list(self._runs.glob("*")):
            folder.mkdir(exist_ok=True)
            if not os.path.lexists(folder / path.name):
                shutil.move(path, folder)
            elif path.is_symlink():  # `latest`
                path.unlink()

    def _remove_nodes(self) -> None:
        try:
            Cluster(self._project.name, file=self.file).down()
        except (Unavailable, InputError):
            log.debug("The runtime has no containers to remove", exc_info=True)

    def __enter__(self) -> "Scratch":
        return self

    def __exit__(self, *_: object) -> None:
        self.reset()
        self._remove_nodes()
        shutil.rmtree(self._project.state, ignore_errors=True)
