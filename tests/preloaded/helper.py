"""Holds the agents, and forks a trainer for each connection. Arguments: its socket and the agents' ports."""

import ctypes
import gc
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path

from tfrig.common.cpuset import parse_cpus
from tfrig.common.protocol import TENSORFLOW_ENVIRONMENT
from tfrig.runtimes.local.supervisor import raise_loopback
from tfrig_ps import inside

PR_SET_PDEATHSIG = 1


def start_agent(number, port):
    cpus = sorted(os.sched_getaffinity(0))
    command = [sys.executable, "-m", "tfrig_ps", "--no-container", "--host=127.0.0.1", f"--port={port}"]
    agent = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
    if int(port) > 2010:  # a worker; as in tfrig's plan for two cores, a ps may use any
        os.sched_setaffinity(agent.pid, [cpus[number % len(cpus)]])
    return agent


def end_after(connection, grace_seconds):
    """A trainer gets a moment to release the nodes, or the next test would wait for their leases to run out."""
    connection.recv(1)
    time.sleep(grace_seconds)
    os._exit(137)


def become(connection, work):
    """Be the process that attach.py stands in for, and end when that does."""
    status = 1
    try:
        message, descriptors, _, _ = socket.recv_fds(connection, 1 << 20, 3)
        sys.argv, environment, folder = json.loads(message)
        for target, descriptor in enumerate(descriptors):
            os.dup2(descriptor, target)
            os.close(descriptor)
        os.environ.update(environment)
        os.chdir(folder)
        work(threading.Thread(target=end_after, args=(connection, 5 * (work is trainer)), daemon=True).start)
        status = 0
    except SystemExit as end:
        status = end.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(OSError):
            sys.stdout.flush()
            connection.send(str(status).encode())
        os._exit(0)


def trainer(watch_connection):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    script = json.loads(Path(sys.argv[1], ".work", "job.json").read_text())["script"]
    if script and script["on"] == "chief" and "TF_USE_LEGACY_KERAS" not in script["environment"]:
        share_import_with_the_chief()
    watch_connection()
    main()


def share_import_with_the_chief():
    """Its process is forked now, before there are threads, and is a child of the trainer as the real one is."""
    address, python = HOME / f"chief-{os.getpid()}", HOME / f"python-{os.getpid()}"
    listener = socket.create_server(str(address), family=socket.AF_UNIX)
    if not os.fork():
        os.dup2(2, 1)  # or the host would wait for this process too
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # a chief that hangs may never let a thread run
        listener.settimeout(60)
        become(listener.accept()[0], chief)
    python.write_text(
        f'#!/bin/sh\nexec "{sys.executable}" -S "{Path(__file__).with_name("attach.py")}" "{address}" "$@"\n'
    )
    python.chmod(0o755)
    sys.executable = str(python)


def chief(watch_connection):
    watch_connection()
    sys.stdout.reconfigure(write_through=True)
    sys.path.insert(0, str(Path(sys.argv[0]).parent))
    gc.enable()
    inside.start()  # as sitecustomize does in a new Python
    runpy.run_path(sys.argv[0], run_name="__main__")


HOME = Path(sys.argv[1]).parent
raise_loopback()
os.sched_setaffinity(0, parse_cpus(os.environ["TFRIG_CPUSET"]))
os.environ.update(TENSORFLOW_ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": "-1"})
agents = [start_agent(number, port) for number, port in enumerate(sys.argv[2:])]
try:
    gc.disable()
    import tfrig_trainer.training  # noqa: F401
    from tfrig_trainer.__main__ import main

    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that ended trainers need no waiting for
    with socket.create_server(sys.argv[1], family=socket.AF_UNIX) as listener:
        print("ready", flush=True)
        while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
            with listener.accept()[0] as connection:
                if not os.fork():
                    become(connection, trainer)
finally:
    for agent in agents:
        agent.terminate()
    os._exit(0)
