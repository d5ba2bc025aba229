"""What the port guard of `tfrig server` costs. Run it in a network of its own, as docs/reference/security.md shows."""

import socket
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack

import numpy as np
import tensorflow.compat.v1 as tf

ROUNDS = 15
#: Each server's port and flags. One that allows everyone has no guard.
SERVERS = {"guard": (2500, []), "no guard": (2501, ["--allow=0.0.0.0/0", "--allow=::/0"])}


def start_server(stack, port, flags):
    command = [sys.executable, "-m", "tfrig", "server", f"--cluster_spec=worker|127.0.0.1:{port}", "--job_name=worker"]
    server = stack.enter_context(subprocess.Popen([*command, *flags], stdout=subprocess.PIPE, text=True))
    stack.callback(server.terminate)
    assert any("is ready" in line for line in server.stdout), "a server did not start"


def calls(stack, port):
    """Return each measurement's call, and how often a round repeats it."""
    with tf.Graph().as_default():
        fed = tf.placeholder(tf.float32)
        size = tf.size(fed)
        session = stack.enter_context(tf.Session(f"grpc://127.0.0.1:{port}"))
    large = np.ones(4 << 20, np.float32)

    def connect():
        with socket.create_connection(("127.0.0.1", port), timeout=30) as connection:
            connection.recv(1)  # gRPC's greeting

    return {
        "16 MiB sent": (lambda: session.run(size, {fed: large}), 10),
        "round trip": (lambda: session.run(size, {fed: 0}), 300),
        "new connection": (connect, 30),
    }


def seconds_each(call, repeats):
    started = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - started) / repeats


with ExitStack() as stack:
    for port, flags in SERVERS.values():
        start_server(stack, port, flags)
    guarded, unguarded = (calls(stack, port) for port, _ in SERVERS.values())
    for name in guarded:
        rounds = [(seconds_each(*guarded[name]), seconds_each(*unguarded[name])) for _ in range(ROUNDS)]
        low, median, high = statistics.quantiles(with_guard / without for with_guard, without in rounds)
        milliseconds = 1000 * statistics.median(without for _, without in rounds)
        print(
            f"{name}: {milliseconds:.2f} ms without the guard, {median:.2f} times that with it ({low:.2f}-{high:.2f})"
        )
