"""What only Kubernetes has. test_contract.py has what it shares with Docker."""

import json
import shutil
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit
from urllib.request import urlopen

import docker
import pytest

from counting import COUNTING, assert_exact, finish
from rig import ENDLESS, REPOSITORY, await_event, await_work, eventually
from tfrig import TfrigError
from tfrig.common.service_api import CONTACT_SECONDS
from tfrig.environments.image_build import ensure_images

pytestmark = [pytest.mark.kubernetes, pytest.mark.long]

ASK_AGENT = """import sys, urllib.request as web
for path, data in (("status", None), ("lease", b'{"run_id": "x"}'), ("health", None)):
    try:
        headers = {"Content-Type": "application/json"}
        answer = web.urlopen(web.Request(f"http://{sys.argv[1]}:3222/{path}", data, headers))
        print(answer.status, len(answer.read()))
    except web.HTTPError as error:
        print(error.code)
"""


def script(rig, text):
    (folder := rig.folder / "code").mkdir(exist_ok=True)
    (folder / "my.py").write_text(text)
    return folder / "my.py"


def test_pods_have_the_files_limits_and_fields_and_agents_ask_for_their_secret(kube):
    own = "x-kubernetes: {tolerations: [{key: spot, operator: Exists}], labels: {team: vision}}"
    kube.edit(workers=1, worker=f"cpus: 0.5\n    mem_limit: 900m\n    pids_limit: 500\n    {own}")
    said = kube.tfrig("up").stderr
    assert said.startswith("Kubernetes: context ") and f"namespace {kube.namespace}." in said.splitlines()[0]
    assert "may use 0.5 CPUs" in said and "no use for pids_limit of worker" in said and "Not pinned" in said
    (worker,) = kube.get("pods", "--selector=team=vision").values()
    limits = {"cpu": "500m", "memory": "943718400"}
    requests = limits | {"ephemeral-storage": "1Gi"}
    assert worker["spec"]["containers"][0]["resources"] == {"limits": limits, "requests": requests}
    assert worker["status"]["qosClass"] == "Guaranteed" and worker["spec"]["tolerations"][0]["key"] == "spot"
    threads = script(kube, "import os\nprint('threads', os.environ['TF_NUM_INTRAOP_THREADS'])")
    assert "| threads 1" in kube.tfrig("run", "--on", "workers", threads).stdout
    assert kube.get("pods", "--selector=team=vision")[worker["metadata"]["name"]]["metadata"] == worker["metadata"]

    asked = kube.kubectl("exec", f"{kube.project}-ps-1", "--", "python", "-c", ASK_AGENT, worker["status"]["podIP"])
    assert asked.splitlines() == ["401", "401", "200 0"]
    assert "cannot work on Kubernetes" in kube.tfrig("fault", "pause", "worker-1", status=2).stderr
    assert kube.json("doctor")["ok"]


def test_training_follows_kubectl_scale_and_an_eviction_and_names_a_pending_pod(kube, numbered):
    with kube.cluster(workers=1).train(model=COUNTING, data=numbered, epochs=ENDLESS) as run:
        (first,) = run.wait_until_busy()
        kube.kubectl("scale", f"statefulset/{kube.project}-worker", "--replicas=2")
        await_work(run, f"{kube.project}-worker-2")
        eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": first}})
        kube.kubectl(
            "create", "--raw", f"/api/v1/namespaces/{kube.namespace}/pods/{first}/eviction", "-f-", text=eviction
        )
        await_event(run, "worker-lost", first)
        await_event(run, "worker-joined", first)
        await_work(run, first)
        nowhere = {"spec": {"replicas": 3, "template": {"spec": {"nodeSelector": {"pool": "none"}}}}}
        kube.kubectl("patch", f"statefulset/{kube.project}-worker", "--patch", json.dumps(nowhere))
        await_event(run, "pod-trouble", f"{kube.project}-worker-3")
        assert "node affinity/selector" in kube.json("status")["nodes"][-1]["health"]
    assert assert_exact(run.folder).header.examples == run.wait().examples


@pytest.mark.parametrize(
    ("line", "flags", "words"),
    [
        ("cpus: 4000", [], ["is Pending (Unschedulable)", "Insufficient cpu"]),
        ("mem_limit: 20m", [], ["OOMKilled", "20Mi", "Raise mem_limit for worker"]),
        ("", ["--image", "localhost:1/absent:1"], ["cannot get its image", "localhost:1/absent"]),
        ("mem_limit: 9g", [], ["cannot be created", "exceeded quota: small"]),
        ("x-kubernetes: {hostPID: true}", [], ["cannot be created", "violates PodSecurity"]),
        ("x-kubernetes: {nodeSelecter: {a: b}}", [], ["nodeSelecter", "Check x-kubernetes"]),
        (
            "x-kubernetes: {volumes: [{name: s, secret: {secretName: nil}}], volumeMounts: [{name: s, mountPath: /s}]}",
            [],
            ["FailedMount", 'secret "nil" not found'],
        ),
    ],
    ids=["pending", "memory", "pull", "quota", "security", "misspelt", "volume"],
)
def test_a_pod_that_cannot_start_is_named_with_its_reason_and_nothing_is_left(kube, line, flags, words):
    kube.kubectl("create", "quota", "small", "--hard=requests.memory=4Gi")
    kube.edit(workers=1, worker=line)
    error = kube.tfrig("run", *flags, script(kube, ""), status=1).stderr.splitlines()[-1]
    assert all(word in error for word in words), error
    eventually(lambda: kube.leftovers() == [], "everything to be gone")


def test_a_script_that_outgrows_its_memory_is_told_so(kube):
    kube.edit(workers=1, ps=0, worker="mem_limit: 600m")
    hungry = script(kube, "blocks = [b'x' * (50 << 20) for _ in range(40)]")
    assert "out of memory" in kube.tfrig("run", "--on", "workers", hungry, status=1).stderr


def test_objects_of_others_are_never_touched(kube):
    kube.kubectl("create", "service", "clusterip", f"{kube.project}-worker", "--clusterip=None")
    assert f"service/{kube.project}-worker is not tfrig's" in kube.tfrig("up", status=2).stderr
    kube.tfrig("-p", "other", "up", "--workers", 1, "--ps", 0)
    before = kube.leftovers()
    assert "down already" in kube.tfrig("down").stdout and kube.leftovers() == before
    on_docker = {"TFRIG_RUNTIME": "docker"}
    assert "also up on Kubernetes" in kube.tfrig("-p", "other", "status", env=on_docker).stderr
    kube.tfrig("-p", "other", "down")
    assert "Kubernetes" not in kube.tfrig("-p", "other", "status", env=on_docker).stderr
    eventually(lambda: kube.leftovers() == [f"{kube.project}-worker"], "only the other's service to be left")


def test_a_run_from_another_machine_is_refused_and_a_deleted_trainer_saves(kube, numbered, tmp_path):
    with kube.cluster().train(model=COUNTING, data=numbered, epochs=ENDLESS) as run:
        run.wait_until_busy()
        refused = kube.tfrig("run", script(kube, ""), env={"XDG_CACHE_HOME": str(tmp_path)}, status=1)
        assert f"in use by run {run.folder.name}" in refused.stderr
        kube.kubectl("delete", "pod", f"{kube.project}-trainer")
        result = run.wait()
    assert result.status == "interrupted" and assert_exact(run.folder).header.examples == result.examples


def test_backup_and_restore_works_on_a_volume_of_the_users(kube):
    kube.enforce("privileged")  # on one node, a folder of that node stands in for a shared disk
    volume = {"name": "shared", "hostPath": {"path": "/tmp"}}
    fields = {"volumes": [volume], "volumeMounts": [{"name": "shared", "mountPath": "/shared"}]}
    kube.file.write_text(f"{kube.file.read_text()}\nx-kubernetes: {json.dumps(fields)}\n")
    lines = [
        "import os, tensorflow as tf",
        "with tf.distribute.MultiWorkerMirroredStrategy().scope():",
        "    model = tf.keras.Sequential([tf.keras.Input((1,)), tf.keras.layers.Dense(1)])",
        "    model.compile('sgd', 'mse')",
        f"backup, epochs = '/shared/{kube.namespace}', []",
        "crash = tf.keras.callbacks.LambdaCallback(lambda epoch, _: epochs.append(epoch) or 1 / (3 - len(epochs)))",
        "data = tf.data.Dataset.from_tensors(([[1.0]] * 2, [[2.0]] * 2))",
        "model.fit(data, epochs=4, callbacks=[tf.keras.callbacks.BackupAndRestore(backup), crash])",
        "print('epochs', epochs)",
    ]
    done = kube.tfrig("run", "--on", "workers", "--keras", 2, "--restarts", 1, script(kube, "\n".join(lines)))
    kube.kubectl("exec", f"{kube.project}-worker-1", "--", "rm", "-rf", f"/shared/{kube.namespace}")
    assert kube.cluster().runs()[0].output().count("epochs [2, 3]") == 2 and "needs a shared volume" in done.stderr


def test_an_image_without_tfrig_and_requirements_run_a_script_through_a_killed_pod(kube):
    image = ensure_images(docker.from_env(), cuda=False).tensorflow
    (requirements := kube.folder / "requirements.txt").write_text("iniconfig")
    text = (REPOSITORY / "examples" / "parameter_server.py").read_text() + "import iniconfig\n"
    with (cluster := kube.cluster()).run(script(kube, text), "45", image=image, requirements=requirements) as run:
        victim = run.wait_until_busy()[-1]
        cluster.fault("kill", victim)
        await_event(run, "worker-joined", victim)
        result = run.wait()
    assert result.status == "finished" and (run.folder / "line.index").exists(), result.error
    assert "tfrig-own:" in kube.get("pods")[victim]["spec"]["containers"][0]["image"]


def test_a_streamed_model_and_its_data_reach_the_workers(kube):
    (data := kube.folder / "numbers.txt").write_text("".join(f"{n % 10}\n" for n in range(640)))
    lines = [
        "import keras, tensorflow as tf",
        "def build_dataset(path, split):",
        "    numbers = tf.data.TextLineDataset(path).map(tf.strings.to_number)",
        "    return numbers.map(lambda n: ([n], tf.cast(n > 4, tf.int32)))",
        "def build_model():",
        "    return keras.Sequential([keras.Input((1,)), keras.layers.Dense(2)])",
    ]
    result = kube.cluster().train(model=script(kube, "\n".join(lines)), data=data, epochs=2).wait()
    assert (result.status, result.examples) == ("finished", 1280), result.error


class Proxy:
    """Between this machine and the API server. While it is cut, it passes nothing on and closes nothing."""

    def __init__(self, kubeconfig):
        config = json.loads(kubeconfig.read_text())
        self._far = urlsplit(config["clusters"][0]["cluster"]["server"])
        self._listener, self._open = socket.create_server(("127.0.0.1", 0)), threading.Event()
        own = f"https://127.0.0.1:{self._listener.getsockname()[1]}"
        config["clusters"][0]["cluster"] |= {"server": own, "tls-server-name": self._far.hostname}
        kubeconfig.write_text(json.dumps(config))
        self._open.set()
        threading.Thread(target=self._accept, daemon=True).start()

    @contextmanager
    def cut(self):
        self._open.clear()
        try:
            yield
        finally:
            self._open.set()

    def _accept(self):
        while True:
            near, far = self._listener.accept()[0], socket.create_connection((self._far.hostname, self._far.port))
            for ends in ((near, far), (far, near)):
                threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, target):
        with suppress(OSError):
            while (block := source.recv(1 << 16)) and self._open.wait(600):
                target.sendall(block)
            self._open.wait(600)
            target.shutdown(socket.SHUT_WR)


def test_a_run_outlives_a_short_loss_of_the_api_server_and_ends_after_a_long_one(kube, numbered, capsys):
    proxy = Proxy(kube.kubeconfig)
    with kube.cluster().train(model=COUNTING, data=numbered, epochs=ENDLESS) as run:
        worker = run.wait_until_busy()[0]
        with proxy.cut():
            time.sleep(CONTACT_SECONDS / 3)  # the length of the fault, not a wait for something
        await_work(run, worker)
        eventually(lambda: "is back" in capsys.readouterr().err, "the connection to be back")
        with proxy.cut():
            trainer = f"{kube.project}-trainer"
            eventually(lambda: "the run is stopped" in kube.kubectl("logs", trainer), "the service to stop it", 180)
            result = run.wait(180)
    assert result.status == "failed" and "could not be reached" in result.error
    fetched = assert_exact(run.folder).header.examples
    assert "Fetching the last files" in kube.tfrig("up").stderr
    assert assert_exact(run.folder).header.examples > fetched
    finish(kube, run.folder)


@pytest.mark.skipif(not shutil.which("docker-registry"), reason="needs Debian's docker-registry")
def test_images_go_through_a_real_registry(kube, points, monkeypatch):
    """It listens on the node's loopback and is forwarded to ours, so both Docker and containerd take plain HTTP."""
    kube.tfrig("up", "--workers", 1, "--ps", 0)
    image = kube.get("pods")[f"{kube.project}-worker-1"]["spec"]["containers"][0]["image"]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": "/tmp/r"}},
        "http": {"addr": f"127.0.0.1:{port}"},
    }
    serve = f"echo '{json.dumps(settings)}' >c; until [ -e go ]; do sleep 0.2; done; exec ./registry serve c"
    kube.enforce("privileged")
    on_the_node = json.dumps({"spec": {"hostNetwork": True}})
    kube.kubectl(
        "run", "registry", f"--image={image}", f"--overrides={on_the_node}", "--command", "--", "sh", "-c", serve
    )
    kube.kubectl("wait", "--for=condition=Ready", "pod/registry")
    kube.kubectl("cp", shutil.which("docker-registry"), "registry:/tmp/registry")
    kube.kubectl("exec", "registry", "--", "touch", "go")
    eventually(lambda: "listening on" in kube.kubectl("logs", "registry"), "the registry")

    monkeypatch.setenv("TFRIG_LOAD_IMAGE", "")
    monkeypatch.setenv("TFRIG_REGISTRY", f"localhost:{port}/team")
    with pytest.raises(TfrigError, match="Could not push"):
        kube.cluster().up()
    with subprocess.Popen(kube.kubectl_command("port-forward", "registry", port), stdout=subprocess.PIPE) as forward:
        threading.Thread(target=forward.stdout.readline() and forward.stdout.read, daemon=True).start()
        engine, own = docker.from_env(), f"localhost:{port}/private/model"
        engine.api.tag(ensure_images(engine, cuda=False).node, own)
        try:
            assert kube.cluster().train(data=points, epochs=1).wait().status == "finished"
            engine.images.push(own)
            assert kube.cluster().run(script(kube, ""), image=own).wait().status == "finished"
            with urlopen(f"http://127.0.0.1:{port}/v2/_catalog", timeout=30) as catalog:
                assert json.load(catalog)["repositories"] == ["private/model", "team/tfrig-trainer"]
        finally:
            forward.kill()
            engine.images.remove(own)
            engine.images.remove(f"localhost:{port}/team/{image}")
    assert kube.get("pods")[f"{kube.project}-worker-1"]["spec"]["containers"][0]["image"].startswith(f"{own}@sha256:")
    pulls = kube.get("events", "--field-selector=reason=Pulled").values()
    assert any(f'Successfully pulled image "localhost:{port}/team/{image}"' in event["message"] for event in pulls)
