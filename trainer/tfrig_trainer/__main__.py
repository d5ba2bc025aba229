"""Carry out the job in a run's folder. The host starts this; see channel.py for how they talk."""

import gc
import os
import shutil
import sys
import traceback
from pathlib import Path

from tfrig.common.errors import TfrigError
from tfrig.common.folder import RunFolder
from tfrig.common.job import Job
from tfrig.common.protocol import ONEDNN, TENSORFLOW_ENVIRONMENT
from tfrig.common.versions import installed_versions
from tfrig_ps.child import thread_environment
from tfrig_trainer.channel import Channel, Interrupted
from tfrig_trainer.fleet import Fleet
from tfrig_trainer.recorder import Recorder
from tfrig_trainer.script_run import ScriptRun
from tfrig_trainer.servers import Servers


def train(job: Job, fleet: Fleet, recorder: Recorder) -> None:
    assert job.training is not None
    fleet.gather(every_worker=False)
    servers = Servers(job.nodes.gpus, job.training.model_file is None, fleet.alive("ps") + fleet.alive("worker"))
    os.environ.update(thread_environment(fleet.own_sampler.allowed_cpus()), CUDA_VISIBLE_DEVICES="-1")
    if not all(address.has_agent for address in job.nodes.addresses or ()):
        os.environ[ONEDNN] = "0"  # or the graphs would be rewritten with ops that someone else's servers may lack
    # Only now is TensorFlow imported, which takes seconds that the nodes use to start their servers.
    gc.disable()
    from tfrig_trainer.training import TrainingRun

    gc.freeze()  # a full collection of TensorFlow's objects would stall the loop for a tenth of a second
    gc.enable()
    TrainingRun(job.training, fleet, servers, recorder).run()


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit("The trainer works on a run's folder that tfrig prepares. Start it with `make train`.")
    folder = RunFolder(Path(sys.argv[1]))
    job = Job.model_validate_json(folder.job.read_bytes())
    os.environ.update(TENSORFLOW_ENVIRONMENT | dict(os.environ))
    channel = Channel(folder.log(job.nodes.trainer_name))
    result = job.result
    result.versions |= installed_versions()
    recorder = Recorder(folder, result, channel)
    fleet = Fleet(job.nodes, recorder)
    try:
        if job.script:
            ScriptRun(job.script, fleet, recorder).run()
        else:
            train(job, fleet, recorder)
        result.status, exit_status = "finished", 0
    except Interrupted:
        result.status, exit_status = "interrupted", 130
    except TfrigError as error:
        result.error, exit_status = str(error), error.exit_status
    except Exception as error:
        traceback.print_exc()
        summary = str(error).strip().partition("\n")[0]
        log = folder.log(job.nodes.trainer_name).relative_to(folder.path)
        result.error, exit_status = f"The trainer failed with {type(error).__name__}: {summary} See {log}.", 1
    fleet.close()
    live = recorder.close()
    shutil.rmtree(folder.work, ignore_errors=True)  # here too, since the host may have been killed
    channel.end(live, exit_status)
    os._exit(exit_status)  # TensorFlow's server cannot be shut down, and calls to lost nodes may never return


if __name__ == "__main__":
    main()
