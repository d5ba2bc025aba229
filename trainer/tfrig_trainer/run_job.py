"""A trainer's process, which carries out one job: it trains a model, or runs a script."""

import gc
import os
import shutil
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

from tfrig.common import debug_log
from tfrig.common.errors import TfrigError
from tfrig.common.job import Training
from tfrig.common.run_folder import RunFolder
from tfrig.common.service_api import Start
from tfrig.common.stacks import Position, Snapshot
from tfrig.common.versions import installed_versions
from tfrig_ps.child_process import adopt_orphans, thread_environment
from tfrig_trainer.channel import Channel, DebugForwarder, Interrupted, print_to_log
from tfrig_trainer.nodes.directory import NodeDirectory, ServerPool
from tfrig_trainer.nodes.node_client import describe_error
from tfrig_trainer.recorder import Recorder
from tfrig_trainer.scripts.launch import ScriptRun


def train(training: Training, directory: NodeDirectory, recorder: Recorder, channel: Channel) -> None:
    gathered = directory.gather(every_worker=False)
    channel.answerers["stacks"] = lambda: _training_positions(directory, recorder)
    servers = ServerPool(directory.nodes.gpus, training.model_file is None, gathered["ps"] + gathered["worker"])
    os.environ.update(thread_environment(directory.own_sampler.allowed_cpus()), CUDA_VISIBLE_DEVICES="-1")
    # Unless the service has done so, TensorFlow is imported only now, while the nodes start their servers.
    gc.disable()
    from tfrig_trainer.training_run import TrainingRun

    gc.freeze()  # a full collection of TensorFlow's objects would stall the loop for a tenth of a second
    gc.enable()
    TrainingRun(training, directory, servers, recorder).run(gathered, channel)


def _training_positions(directory: NodeDirectory, recorder: Recorder) -> Snapshot:
    """No Python of the user's runs on these nodes."""
    nodes = [*directory.alive("ps"), *directory.alive("worker")]
    own = Position(node=directory.nodes.trainer_name, state="serving", detail=f"at {recorder.live().phase}")
    positions = [own, *(Position(node=node.address.name, state="serving") for node in nodes)]
    return Snapshot(seconds=recorder.now(), reason="request", positions=positions)


def run_job(incoming: int, outgoing: int, questions: int) -> int:
    """Read the run's job from the service, carry it out, and return the exit status. The arguments are descriptors."""
    lines = os.fdopen(incoming, "rb")
    start = Start.model_validate_json(lines.readline())
    job, folder = start.job, RunFolder(Path(start.folder))
    print_to_log(folder.log(job.nodes.trainer_name))
    channel = Channel(lines, os.fdopen(outgoing, "wb"), Connection(questions))
    debug_log.attach(DebugForwarder(channel))
    result = job.result
    result.versions |= installed_versions()
    if job.script and job.script.python:
        result.versions = {"tfrig": result.versions["tfrig"]} | job.script.python.versions
    recorder = Recorder(folder, result, channel)
    directory = NodeDirectory(job.nodes, recorder, channel.check_stop)
    try:
        if job.script:
            adopt_orphans()
            ScriptRun(job.script, directory, recorder, channel).run()
        elif job.training:
            train(job.training, directory, recorder, channel)
        result.status, exit_status = "finished", 0
    except Interrupted:
        result.status, exit_status = "interrupted", 130
    except TfrigError as error:
        result.error, exit_status = str(error), error.exit_status
    except Exception as error:
        traceback.print_exc()
        log = folder.log(job.nodes.trainer_name).relative_to(folder.path)
        result.error, exit_status = (
            f"The trainer failed with {type(error).__name__}: {describe_error(error)}. See {log}.",
            1,
        )
    ran_users_code = bool(job.script or (job.training and job.training.model_file))
    if errors := directory.close(ran_users_code=ran_users_code):
        result.status = "failed"
        result.error = "\n".join([result.error, *errors] if result.error else errors)
        exit_status = exit_status or 1
    live = recorder.close()
    shutil.rmtree(folder.work, ignore_errors=True)  # here too, since the host may have been killed
    channel.end(live, exit_status)
    return exit_status
