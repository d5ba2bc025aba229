"""`tfrig server` and `tfrig train --cluster-spec`, on hosts that share no folder and no clock."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from hosts import Hosts, can_make_hosts
from rig import ENDLESS, REPOSITORY, SCRIPTS, Rig, eventually
from tfrig.common.cluster_spec import parse_spec
from tfrig.common.errors import TfrigError
from tfrig.common.protocol import files_root
from tfrig.environments.interpreter import host_interpreter
from tfrig.environments.virtualenv import install_requirements
from tfrig.plan.requirements_file import read_requirements
from tfrig_trainer.nodes.preflight import check_cluster

TASKS = [("ps", 0), ("worker", 0), ("worker", 1)]
#: Two hosts that are in no spec.
STRANGER, FRIEND = 3, 4
#: For each address, whether a gRPC server answers there. One greets its client with a frame of settings.
GREETS = """
import socket, sys
for address in sys.argv[1:]:
    host, port = address.split(":")
    with socket.create_connection((host, port), timeout=30) as connection:
        print(bool(connection.recv(1)))
"""
#: Starts a server on its task's port, and keeps it until the run is stopped.
SERVES = """
import json, os
import tfrig_ps.preload
from tensorflow.python.training.server_lib import ClusterSpec, Server
config = json.loads(os.environ["TF_CONFIG"])
server = Server(ClusterSpec(config["cluster"]), config["task"]["type"], config["task"]["index"])
print("script serves")
server.join()
"""
PREFLIGHT = """
import sys
from tfrig.common.cluster_spec import parse_spec
from tfrig_trainer.nodes import preflight
preflight.LISTEN_SECONDS = 2
preflight.check_cluster(parse_spec(sys.argv[1]).jobs)
"""
COPIES = """
import json, os, sys
config = json.loads(os.environ["TF_CONFIG"])
index = config["task"]["index"]
open(f"{index}.txt", "w").write(open(sys.argv[1]).read() + " " + config["cluster"]["worker"][index])
"""


@pytest.fixture
def trainer(tmp_path, mnist):
    return Rig(tmp_path, "elsewhere", uses_docker=False)


@pytest.fixture
def hosts(tmp_path):
    if not can_make_hosts():
        pytest.skip("needs iproute2, and user and time namespaces")
    hosts = Hosts(tmp_path, 5)
    yield hosts
    hosts.close()


def spec_of(hosts):
    first, *others = [f"{address}:2500" for address in hosts.addresses[:3]]
    return {"ps": [first], "worker": others}


def refusal(hosts, spec):
    """What the trainer's preflight says, without the seconds that a whole command takes."""
    check = [*hosts.here, sys.executable, "-c", PREFLIGHT, json.dumps(spec)]
    return subprocess.run(check, capture_output=True, text=True, timeout=120).stderr


def greeted(hosts, host, *addresses):
    return [line == "True" for line in hosts.run(host, "-c", GREETS, *addresses).split()]


def test_servers_of_tfrig_train_run_scripts_and_serve_plain_clients(trainer, hosts, small_data, tmp_path, monkeypatch):
    monkeypatch.setenv("TFRIG_AGENT_SECRET", "ours")
    spec = spec_of(hosts)
    old_form = f"worker|{';'.join(spec['worker'])},ps|{spec['ps'][0]}"
    flags = [[f"--cluster_spec={old_form}", f"--job_name={job}", f"--task_id={index}"] for job, index in TASKS]
    logs = [tmp_path / f"{i}.log" for i in range(3)]
    for ready in [hosts.start(i, logs[i], "is ready", "-m", "tfrig", "server", *flags[i]) for i in range(3)]:
        ready()

    result = trainer.json(
        "train", "--data", small_data, "--mode", "sync", "--cluster-spec", old_form, prefix=hosts.here
    )
    nodes = {node["name"]: node for node in result["nodes"]}
    assert (result["runtime"], result["events"]) == ("cluster-spec", []) and result["test_accuracy"] > 0.8
    assert all(nodes[name]["cpu_seconds"] > 0 for name in ("ps-0", "worker-0", "worker-1"))
    assert nodes["worker-0"]["examples"] and nodes["worker-1"]["examples"]
    timeline = json.loads((trainer.runs / "latest" / "timeline.json").read_text())
    times = [sample[0] for samples in timeline["samples"].values() for sample in samples]
    assert min(times) >= 0 and max(times) <= timeline["phases"][-1]["end"] + 1

    (project := tmp_path / "project").mkdir()
    (project / "my.py").write_text(COPIES)
    (project / "word").write_text("hello")
    run = ["run", "--cluster-spec", old_form, "--on", "workers", "-w", project, "my.py", project / "word"]
    result = trainer.json(*run, prefix=hosts.here)
    assert [(project / f"{index}.txt").read_text() for index in (0, 1)] == [f"hello {a}" for a in spec["worker"]]
    assert not os.path.lexists(files_root(result["id"]))
    assert not any("Refused" in log.read_text() for log in logs)
    assert (
        "asks for a secret" in trainer.tfrig(*run, prefix=hosts.here, env={"TFRIG_AGENT_SECRET": "x"}, status=1).stderr
    )

    assert hosts.run(0, REPOSITORY / "examples/labs/servers/client.py", f"grpc://{spec['worker'][0]}") == "42\n"
    assert greeted(hosts, STRANGER, *spec["ps"], *spec["worker"]) == [False] * 3

    said = refusal(hosts, spec | {"worker": spec["worker"][:1]})
    assert f"ps 0 at {spec['ps'][0]} disagrees about the spec: its own has worker 1 at {spec['worker'][1]}" in said


def test_no_server_of_a_run_admits_a_stranger(trainer, hosts, points, tmp_path, monkeypatch):
    monkeypatch.setenv("TFRIG_AGENT_SECRET", "ours")
    worker, chief = f"{hosts.addresses[0]}:2500", "10.77.0.1:2600"
    flags = [f"--cluster_spec=worker|{worker}", "--job_name=worker", f"--allow={hosts.addresses[FRIEND]}"]
    hosts.start(0, tmp_path / "server.log", "is ready", "-m", "tfrig", "server", *flags)()
    assert [greeted(hosts, host, worker) for host in (0, FRIEND, STRANGER)] == [[True], [True], [False]]
    assert f"pass --allow {hosts.addresses[STRANGER]}" in (tmp_path / "server.log").read_text()

    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "my.py").write_text(SERVES)
    runs = {
        "examples/s": (1, ["train", "--data", points, "--epochs", ENDLESS]),
        "script serves": (2, ["run", "--on", "all", "--no-profile", tmp_path / "code" / "my.py"]),
    }
    for sign, (times, arguments) in runs.items():
        log = tmp_path / f"{arguments[0]}.log"
        command = [*hosts.here, *trainer.command(*arguments, "--cluster-spec", f"worker|{worker},chief|{chief}")]
        with log.open("w") as output, subprocess.Popen(command, cwd=tmp_path, stdout=output, stderr=output) as run:
            try:
                eventually(lambda: log.read_text().count(sign) >= times, f"{sign!r} in {log}")  # noqa: B023
                assert greeted(hosts, FRIEND, worker, chief) == [True, True]
                assert greeted(hosts, STRANGER, worker, chief) == [False, False]
            finally:
                run.send_signal(signal.SIGINT)
                run.wait(60)
        assert f"The trainer refused a connection from {hosts.addresses[STRANGER]}" in log.read_text()


def test_plain_servers_train_two_different_models_in_a_row(trainer, hosts, small_data, tmp_path):
    spec, script = spec_of(hosts), SCRIPTS / "plain_server.py"
    arguments = [[script, json.dumps(spec), job, str(index)] for job, index in TASKS]
    for ready in [hosts.start(i, tmp_path / f"{i}.log", "is ready", *arguments[i]) for i in range(3)]:
        ready()
    (tmp_path / "spec.json").write_text(json.dumps(spec))

    for model, local_steps in (("mlp", "auto"), ("softmax", 1)):
        flags = ["--data", small_data, "--model", model, "--mode", "sync", "--cluster-spec", "spec.json"]
        result = trainer.json("train", *flags, "--local-steps", local_steps, "--epochs", 4, prefix=hosts.here)
        workers = [node for node in result["nodes"] if node["role"] == "worker"]
        assert result["test_accuracy"] > 0.8 and result["findings"] == []
        assert [(bool(n["examples"]), n["cpu_seconds"], n["cpus"]) for n in workers] == [(True, None, None)] * 2

    said = refusal(hosts, spec | {"worker": spec["worker"][::-1]})
    assert f"worker 0 at {spec['worker'][1]} disagrees about the spec: it was started as worker 1" in said
    assert "its own has a worker 1" in refusal(hosts, spec | {"worker": spec["worker"][:1]})


def test_each_kind_of_absent_task_is_told_apart(trainer, hosts, small_data, tmp_path):
    hosts.start(0, tmp_path / "web.log", "Serving", "-u", "-m", "http.server", "2500")()
    web, idle = spec_of(hosts)["ps"][0], spec_of(hosts)["worker"][0]
    said = refusal(hosts, {"worker": [web, idle, "wroker.invalid:2500", "10.77.0.99:2500"]})
    assert f"worker 0 at {web} is listening, but is no TensorFlow server" in said
    assert f"worker 1 at {idle} has no server" in said
    assert "worker 2 at wroker.invalid:2500 cannot be found" in said
    assert "worker 3 at 10.77.0.99:2500 cannot be reached" in said
    flags = ["--data", small_data, "--cluster-spec", f"worker|{web}"]
    assert "is no TensorFlow server" in trainer.tfrig("train", *flags, prefix=hosts.here, status=1).stderr


@pytest.mark.long
@pytest.mark.parametrize("version", ["2.15", "2.17"])
def test_a_real_server_of_another_release_is_named(trainer, hosts, small_data, tmp_path, version):
    (tmp_path / "requirements.txt").write_text(f"tensorflow-cpu=={version}.*")
    other = install_requirements(read_requirements(tmp_path / "requirements.txt"), host_interpreter(os.environ))
    spec = {"worker": spec_of(hosts)["ps"]}
    arguments = [SCRIPTS / "plain_server.py", json.dumps(spec), "worker", "0"]
    hosts.start(0, tmp_path / "0.log", "is ready", *arguments, python=other.folder / "bin" / "python")()
    flags = ["--data", small_data, "--cluster-spec", json.dumps(spec)]
    said = trainer.tfrig("train", *flags, prefix=hosts.here, status=1).stderr
    assert f"worker 0 at {spec['worker'][0]} runs TensorFlow {version}." in said


def test_a_server_of_another_tensorflow_version_is_named(monkeypatch):
    """The server is a stand-in that answers as TensorFlow 2.19 does, so that nothing is downloaded."""
    name = b"/job:worker/replica:0/task:0/device:CPU:0"
    device = bytes([0x0A, len(name)]) + name + b"\x12\x03CPU"

    def refuse(_, context):
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, "above current version 2129 for TensorFlow 2.19.1.  Please")

    calls = {"GetStatus": lambda *_: bytes([0x0A, len(device)]) + device, "RegisterGraph": refuse}
    handlers = {call: grpc.unary_unary_rpc_method_handler(answer) for call, answer in calls.items()}
    server = grpc.server(
        ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler("tensorflow.WorkerService", handlers)]
    )
    port = server.add_insecure_port("127.0.0.1:0")
    monkeypatch.setattr(
        "tfrig_trainer.nodes.preflight.read_status", lambda *_, **__: (_ for _ in ()).throw(TfrigError("no agent"))
    )
    server.start()
    try:
        with pytest.raises(TfrigError, match=rf"worker 0 at 127.0.0.1:{port} runs TensorFlow 2.19.1, and this trainer"):
            check_cluster(parse_spec(f"worker|127.0.0.1:{port}").jobs)
    finally:
        server.stop(None)
