"""A runtime for the numerical tests: real servers, and trainers and chiefs forked from one import of TensorFlow.

It is this folder and nothing else, which also shows what a new runtime takes.
"""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tfrig import runtimes
from tfrig.common.job import Address, Nodes
from tfrig.plan.needs import Provided
from tfrig.runtimes.contract import Prepared, Runtime
from tfrig.runtimes.local.isolation import UNSHARE
from tfrig.runtimes.trainer import Trainer

HERE = Path(__file__).parent
PORTS = {"ps": [2001, 2002], "worker": [2011, 2012, 2013]}


class ForkedTrainer(Trainer):
    def __init__(self, folder, log):
        attach = [sys.executable, "-S", HERE / "attach.py", os.environ["PRELOADED_SOCKET"]]
        super().__init__([*attach, "tfrig_trainer", folder.path], {}, log)

    def kill(self):
        self._process.kill()  # the fork ends when its connection does


class PreloadedRuntime(Runtime):
    name = "preloaded"

    def __init__(self, project, file):
        self._project = project.name

    def prepare(self, shape, needs, folder):
        nodes = Nodes(
            trainer_name=f"{self._project}-trainer", workers=shape.workers or 2, ps=1 if shape.ps is None else shape.ps
        )
        for role, count in (("ps", nodes.ps), ("worker", nodes.workers)):
            for number, port in enumerate(PORTS[role][:count], start=1):
                nodes.addresses.append(Address(name=f"{role}-{number}", role=role, host="127.0.0.1", port=port))
        log = folder.log(nodes.trainer_name)
        return Prepared(nodes, Provided(code=needs.code and str(needs.code)), lambda: ForkedTrainer(folder, log))


open_runtime = PreloadedRuntime


@contextmanager
def serving(folder):
    """Start the nodes in a network of their own. Gives the helper's process and the variables that select them."""
    (folder / "runtimes").mkdir()
    (folder / "runtimes" / "preloaded").symlink_to(HERE)
    runtimes.__path__.append(str(folder / "runtimes"))
    ports = [str(port) for ports in PORTS.values() for port in ports]
    command = [*UNSHARE, sys.executable, HERE / "helper.py", folder / "socket", *ports]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as helper:
        try:
            assert helper.stdout.readline() == "ready\n"  # or it has ended
            yield helper, {"TFRIG_RUNTIME": "preloaded", "PRELOADED_SOCKET": str(folder / "socket")}
        finally:
            runtimes.__path__.remove(str(folder / "runtimes"))
