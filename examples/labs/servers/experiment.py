"""grpc_tensorflow_server: no such file."""

import subprocess
import sys
from pathlib import Path

from tfrig import Cluster, TfrigError

STARTS_SERVERS = True  # so tfrig runs this in a network of its own
SPEC = "worker|127.0.0.1:2500;127.0.0.1:2501,ps|127.0.0.1:2222"


def start_server(job, index, spec=SPEC):
    arguments = ["server", f"--cluster_spec={spec}", f"--job_name={job}", f"--task_id={index}"]
    print("$ tfrig", *arguments)
    return subprocess.Popen([sys.executable, "-m", "tfrig", *arguments], stdout=subprocess.PIPE, text=True)


def await_ready(server):
    """A server says that it is ready, or ends, within its own deadline."""
    assert any("is ready" in line for line in server.stdout), "a server did not start"


def stop(server):
    server.terminate()
    server.communicate(timeout=30)


def experiment(lab):
    def train(spec):
        return Cluster(runs=lab.folder).train(model="softmax", data=lab.mnist, epochs=1, cluster_spec=spec)

    servers = [start_server("ps", 0), start_server("worker", 0), start_server("worker", 1)]
    try:
        for server in servers:
            await_ready(server)
        client = [sys.executable, Path(__file__).with_name("client.py"), "grpc://127.0.0.1:2500"]
        answer = subprocess.run(client, capture_output=True, text=True, timeout=120).stdout.strip()
        print(f"\nA plain TensorFlow client, with a variable on the ps and a sum on worker 1, got: {answer}")
        assert answer == "42", "the plain client got no answer"
        yield "three servers", (run := train(SPEC))
        assert run.wait().status == "finished", "training on the three servers failed"

        print("\n== an invalid address")
        try:
            train("worker|192.168.555.254:2500")
            raise AssertionError("the invalid address was accepted")
        except TfrigError as refusal:
            print(refusal)
            assert "192.168.555.254:2500" in str(refusal), "the invalid address was not named"

        stop(servers.pop())
        yield "a missing task", (run := train(SPEC))
        assert "worker 1 at 127.0.0.1:2501 has no server" in str(run.wait().error), "the missing task was not named"

        servers.append(start_server("worker", 1, SPEC.replace("2222", "2223")))
        await_ready(servers[-1])
        yield "differing specs", (run := train(SPEC))
        assert "2501 disagrees about the spec" in str(run.wait().error), "the differing spec was not named"
    finally:
        for server in servers:
            stop(server)
