"""From the Compose file to pods, and from pods to what is said of them."""

import pytest

from kube import documented_role
from rig import RELEASED, Rig
from tfrig import Cluster, TfrigError
from tfrig.common.errors import InputError
from tfrig.plan.request import Mount
from tfrig.runtimes.kubernetes.kubectl import RIGHTS
from tfrig.runtimes.kubernetes.manifests import Image, Manifests, State, folders_for
from tfrig.runtimes.kubernetes.pod_settings import Settings, read_settings
from tfrig.runtimes.kubernetes.pod_status import as_pods


@pytest.fixture
def settings(tmp_path):
    rig = Rig(tmp_path, "unit", uses_docker=False)

    def read(worker="", top=""):
        rig.edit(worker=worker)
        rig.file.write_text(f"{rig.file.read_text()}\n{top}")
        return read_settings(rig.file)

    return read


def objects(settings, **state):
    return Manifests("p", State(image=Image(name="i", pull_policy="Never", architecture="amd64"), **state), settings)


def pod_of(settings, role="worker", **state):
    return objects(settings, **state).stateful_set(role, 1)["spec"]["template"]["spec"]


def test_the_manuals_role_is_what_the_doctor_asks_for():
    rules = {".".join(filter(None, r["resources"] + r["apiGroups"])): r["verbs"] for r in documented_role()["rules"]}
    assert rules == {resource: list(verbs) for resource, verbs in RIGHTS.items()}


def test_the_shipped_and_the_released_compose_file_have_no_setting_to_warn_of(settings):
    for each in (settings(), read_settings(RELEASED / "compose.yaml")):
        assert [service.ignored for service in each.values()] == [(), (), ()]


@pytest.mark.parametrize(
    ("line", "cpus", "memory_bytes"),
    [
        ("cpus: '1.5'\n    mem_limit: 2GB", 1.5, 2 << 30),
        ("mem_limit: 1073741824", None, 1 << 30),
        ("deploy: {resources: {limits: {cpus: '2', memory: 512M}}}", 2, 512 << 20),
        ("cpus: ${UNSET_HERE:-3}\n    mem_limit: ${SIZE}", 3, 1536 << 20),
    ],
)
def test_limits_are_read_as_compose_reads_them(settings, monkeypatch, line, cpus, memory_bytes):
    monkeypatch.setenv("SIZE", "1.5g")
    worker = settings(line)["worker"]
    assert (worker.cpus, worker.memory_bytes, worker.ignored) == (cpus, memory_bytes, ())


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("cpus: many", "worker has cpus 'many'"),
        ("mem_limit: -1", "mem_limit -1"),
        ("environment: [A=$UNSET_HERE]", "UNSET_HERE, which is not set"),
        ("x-kubernetes: [a]", "not a map"),
        ("x-kubernetes: {resources: {limits: 5}}", "not a map"),
        ("x-kubernetes: {volumeMounts: /data}", "not a list of maps"),
    ],
)
def test_a_setting_that_cannot_be_read_is_named(settings, line, words):
    with pytest.raises(InputError, match=words):
        settings(line)


def test_users_fields_are_added_to_ours_and_their_text_stays_text(settings):
    own = "environment: [SAID=$$(HOME)]\n    x-kubernetes: {nodeSelector: {pool: a}, tolerations: [{key: own}]}"
    read = settings(own, "x-kubernetes: {tolerations: [{key: all}], volumeMounts: [{name: v, mountPath: /v}]}")
    worker, ps = pod_of(read), pod_of(read, "ps")
    assert worker["nodeSelector"] == {"kubernetes.io/arch": "amd64", "pool": "a"}
    assert (worker["tolerations"], ps["tolerations"]) == ([{"key": "all"}, {"key": "own"}], [{"key": "all"}])
    assert ps["containers"][0]["volumeMounts"][-1] == {"name": "v", "mountPath": "/v"}
    assert worker["containers"][0]["env"][-1] == {"name": "SAID", "value": "$$(HOME)"}


def test_only_workers_ask_for_a_gpu(settings):
    limits = [pod_of(settings(), role, gpus="all")["containers"][0]["resources"]["limits"] for role in ("worker", "ps")]
    assert limits == [{"cpu": "1000m", "nvidia.com/gpu": "1"}, {}]


def resources_of(settings, role="worker", **state):
    return pod_of(settings, role, **state)["containers"][0]["resources"]


@pytest.mark.parametrize(
    ("cpus", "requested", "limit"), [(None, "250m", "1000m"), (0.5, "500m", "500m"), (2, "2000m", "2000m")]
)
def test_a_worker_reserves_the_cpus_that_were_chosen_or_else_a_quarter(settings, cpus, requested, limit):
    resources = resources_of(settings(), worker_cpus=cpus)
    assert (resources["requests"]["cpu"], resources["limits"]["cpu"]) == (requested, limit)


def test_pods_request_storage_unless_the_user_has_limited_it(settings):
    for platform, size in (("other", "1Gi"), ("autopilot", "10Gi")):
        resources = resources_of(settings(), "ps", platform=platform)
        assert resources["requests"]["ephemeral-storage"] == size and "ephemeral-storage" not in resources["limits"]
    limited = settings("x-kubernetes: {resources: {limits: {ephemeral-storage: 500Mi}}}")
    assert "ephemeral-storage" not in resources_of(limited)["requests"]


def test_openshift_chooses_the_uid(settings):
    assert pod_of(settings())["securityContext"]["runAsUser"] == 65532
    assert set(pod_of(settings(), platform="openshift")["securityContext"]) == {"runAsNonRoot", "seccompProfile"}


def test_pods_opt_out_of_sidecars_and_the_trainer_out_of_evictions_unless_the_user_opts_in(settings):
    inject, evict = "sidecar.istio.io/inject", "cluster-autoscaler.kubernetes.io/safe-to-evict"
    opted_in = f"x-kubernetes: {{labels: {{{inject}: 'true'}}, annotations: {{{evict}: 'true'}}}}"
    for top, expected in (("", "false"), (opted_in, "true")):
        made = objects(settings(top=top))
        trainer = made.trainer("run", "alice@laptop", has_gpu=False)["metadata"]
        worker = made.stateful_set("worker", 1)["spec"]["template"]["metadata"]
        assert [trainer["labels"][inject], worker["labels"][inject], trainer["annotations"][evict]] == [expected] * 3
        assert trainer["annotations"]["karpenter.sh/do-not-disrupt"] == "true"


def test_a_probe_is_placed_like_the_trainer_and_gets_no_volume_or_secret(settings):
    fields = "imagePullSecrets: [{name: pull}], volumes: [{name: v}], volumeMounts: [{name: v, mountPath: /v}]"
    probe = objects(settings(top=f"x-kubernetes: {{{fields}, env: [{{name: KEY, value: made-up}}]}}")).probe(
        "n", "i", []
    )
    assert probe["spec"]["imagePullSecrets"] == [{"name": "pull"}] and "volumes" not in probe["spec"]
    assert not {"env", "volumeMounts"} & set(probe["spec"]["containers"][0])
    assert probe["metadata"]["labels"]["app.kubernetes.io/instance"] == "i"


def test_pods_get_a_folder_for_each_mount_and_keep_their_own(tmp_path):
    (file := tmp_path / "file").touch()
    targets = {"/data/a": tmp_path, "/data/b.csv": file, "/root/project": tmp_path, "/tmp/x": tmp_path}
    assert folders_for([Mount(source, target) for target, source in targets.items()], []) == ["/data", "/root"]
    theirs = Settings(extension={"volumeMounts": [{"mountPath": "/shared"}]})
    for source, target in ((file, "/x.csv"), (file, "/etc/x"), (tmp_path, "/tmp"), (tmp_path, "/shared/x")):
        with pytest.raises(InputError, match=target):
            folders_for([Mount(source, target)], [theirs])


def test_an_evicted_pod_and_one_that_does_not_exist_yet_are_told_apart(settings):
    wanted = objects(settings()).stateful_set("worker", 2)
    metadata = wanted["metadata"] | {"name": "p-worker-1", "uid": "1"}
    status = {"phase": "Failed", "reason": "Evicted", "message": "The node was low on resource: memory."}
    pods = as_pods([{"kind": "Pod", "metadata": metadata, "status": status}, wanted])
    assert [pod.health for pod in pods] == [f"was ended by Kubernetes (Evicted): {status['message']}", "not created"]


@pytest.mark.parametrize(
    ("ready", "deleted", "health"),
    [
        ("True", None, "healthy"),
        ("False", None, "on a machine that does not answer (m-7)"),
        ("False", "2999-01-01T00:00:00Z", "terminating"),
        ("False", "2020-01-01T00:00:00Z", "on a machine that does not answer (m-7)"),
    ],
)
def test_a_pod_whose_machine_is_down_is_not_taken_for_healthy_or_ending(settings, ready, deleted, health):
    metadata = objects(settings()).stateful_set("worker", 1)["metadata"] | {"name": "p-worker-1", "uid": "1"}
    status = {
        "conditions": [{"type": "Ready", "status": ready}],
        "containerStatuses": [{"name": "worker", "ready": True, "state": {"running": {}}}],
    }
    metadata |= {"deletionTimestamp": deleted} if deleted else {}
    (pod,) = as_pods([{"kind": "Pod", "metadata": metadata, "spec": {"nodeName": "m-7"}, "status": status}])
    assert pod.health == health


@pytest.mark.parametrize(("name", "words"), [("my_lab", "cannot name objects"), ("lab", "kubectl is not installed")])
def test_what_is_lacking_is_named_before_any_cluster_is_asked(monkeypatch, tmp_path, name, words):
    monkeypatch.setenv("TFRIG_RUNTIME", "kubernetes")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(TfrigError, match=words):
        Cluster(name).status()
