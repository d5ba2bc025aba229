"""The commands that start a run."""

import os
from typing import Annotated

from typer import Exit, Option

from tfrig.cli.options import Cpus, File, Gpus, Json, ProjectName, Ps, Workers, json_output
from tfrig.cluster import Cluster
from tfrig.common.record import Result
from tfrig.console import say
from tfrig.progress import show_progress
from tfrig.run import Run
from tfrig.tables import headline, node_table


def train(
    model: Annotated[str | None, Option(metavar="NAME", help="softmax, mlp or cnn. [default: mlp]")] = None,
    data: Annotated[
        str | None,
        Option(metavar="PATH", help="An IDX folder, .npz or CSV. [default: $TFRIG_DATA, else MNIST]"),
    ] = None,
    epochs: Annotated[int | None, Option(help="Passes over the data. [default: the model's]")] = None,
    worker_batch_size: Annotated[int | None, Option(help="Examples in one worker's step. [default: 64]")] = None,
    learning_rate: Annotated[float | None, Option(help="[default: the model's]")] = None,
    seed: Annotated[int | None, Option(help="For the first weights, the order and dropout. [default: 0]")] = None,
    mode: Annotated[str | None, Option(metavar="async|sync", help="How changes are merged. [default: async]")] = None,
    local_steps: Annotated[
        str | None,
        Option(metavar="N|auto", help="Steps that a worker takes between exchanges. [default: auto]"),
    ] = None,
    resume: Annotated[
        str | None, Option(metavar="RUN", help="Go on from this run's last checkpoint, or latest.")
    ] = None,
    cluster_spec: Annotated[
        str | None, Option(metavar="SPEC", help="Train on servers that run elsewhere: JSON, a file or job|host:port.")
    ] = None,
    workers: Workers = None,
    ps: Ps = None,
    cpus: Cpus = None,
    gpus: Gpus = None,
    json: Json = False,
    project: ProjectName = None,
    file: File = None,
) -> None:
    """Train a model on the cluster, which is brought up first if it is down."""
    cluster = Cluster(project, file=file, workers=workers, ps=ps, cpus=cpus, gpus=gpus)
    with json_output(json) as emit:
        run = cluster.train(
            model=model,
            data=data,
            epochs=epochs,
            worker_batch_size=worker_batch_size,
            learning_rate=learning_rate,
            seed=seed,
            mode=mode,
            local_steps=int(local_steps) if local_steps and local_steps.removeprefix("-").isdecimal() else local_steps,
            resume=resume,
            cluster_spec=cluster_spec,
        )
        result = _follow(run)
        emit(result)
    raise Exit(_exit_status(run, result))


def _follow(run: Run) -> Result:
    try:
        show_progress(run)
    except KeyboardInterrupt:
        say("Saving and stopping.")
    result = run.stop()
    if result.examples or not result.error:
        print(f"\n{node_table(result)}\n\n{headline(result)}")
        print(f"The run is in {os.path.relpath(run.folder)}.", flush=True)
    if result.error:
        say(result.error)
    if result.status != "finished" and result.examples:
        say(f"To go on from its last checkpoint: tfrig train --resume {result.id}")
    return result


def _exit_status(run: Run, result: Result) -> int:
    return {"finished": 0, "interrupted": 130}.get(result.status, run._exit_status or 1)
