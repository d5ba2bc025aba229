"""--link on real containers. A link is never faster than asked; how close it comes is for the benchmark."""

import json

import pytest
from docker.errors import APIError
from docker.types import IPAMConfig, IPAMPool

from counting import COUNTING, assert_exact
from rig import ENDLESS, REPOSITORY, await_event, await_work, events, eventually
from tfrig import TfrigError
from tfrig.runtimes.docker import link

CLIENT = REPOSITORY / "examples" / "bench" / "tcp_speed.py"


def helpers(rig):
    return rig.docker.api.containers(all=True, filters={"label": f"tfrig.link={rig.project}"})


def link_bytes(container):
    """What the container's kernel has received through a link, or None if it has none."""
    lines = container.exec_run(["cat", "/proc/net/dev"]).output.decode().splitlines()
    counts = [int(line.partition(":")[2].split()[0]) for line in lines if line.strip().startswith("link")]
    return sum(counts) if counts else None


def assert_no_links(rig):
    eventually(lambda: not helpers(rig), "the switch to be gone")
    assert {link_bytes(node) for role in ("ps", "worker") for node in rig.containers(role)} == {None}


@pytest.mark.parametrize("online", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_plain_client_is_held_to_the_link_and_no_node_gains_a_capability(docker_rig, online):
    run = docker_rig.cluster().run(CLIENT, on="workers", profile=False, link="50 Mbit/s, 20ms", online=online)
    result = run.wait()
    assert (result.status, result.config["link"]) == ("finished", "50mbit,20ms"), result.error
    assert not any(kind.endswith("-lost") for kind, _ in events(result))
    seen = json.loads((run.folder / "measured.json").read_text())
    # A receiver that was held up reads its backlog at once. Without a link, it is 300 times as fast.
    assert 0 < 8 * seen["bytes_per_second"] < 2 * 50e6 and seen["delay_seconds"] >= 0.02
    for worker in docker_rig.containers("worker"):
        assert "CapBnd:\t0000000000000000" in worker.exec_run(["cat", "/proc/1/status"]).output.decode()
    assert_no_links(docker_rig)


@pytest.mark.long
def test_a_rate_beyond_this_machine_is_said(docker_rig):
    result = docker_rig.cluster().run(CLIENT, on="workers", profile=False, link="400gbit").wait()
    assert result.status == "finished" and ("link-limited", None) in events(result)


@pytest.mark.long
def test_nodes_that_join_or_come_back_get_their_link(own_rig, numbered):
    cluster = own_rig.cluster(workers=1)
    with cluster.train(model=COUNTING, data=numbered, epochs=ENDLESS, link="10mbit,1ms") as run:
        (first,), ps = run.wait_until_busy(), own_rig.containers("ps")[0].name
        cluster.up(workers=2)
        (second,) = (worker.name for worker in own_rig.containers("worker") if worker.name != first)
        await_work(run, second)
        cluster.fault("disconnect", first)
        await_event(run, "worker-lost", first)
        cluster.fault("clear", first)
        await_event(run, "worker-joined", first)
        cluster.fault("kill", ps)
        await_event(run, "ps-recovered", ps)
        for name in (first, second):
            await_work(run, name)
        assert all(link_bytes(node) > 4000 for node in own_rig.containers())
    assert assert_exact(run.folder).header.examples == run.wait().examples


@pytest.mark.long
def test_a_killed_command_leaves_no_link_and_its_run_still_saves(own_rig, numbered):
    flags = ("--model", COUNTING, "--data", numbered, "--epochs", ENDLESS, "--link", "100mbit")
    with own_rig.spawn("train", *flags) as command:
        assert helpers(own_rig) and all(map(link_bytes, own_rig.containers("worker")))
        command.kill()
    assert_no_links(own_rig)
    eventually((own_rig.runs / "latest" / "result.json").exists, "the run to be saved")
    assert_exact(own_rig.runs / "latest")


@pytest.mark.long
def test_a_switch_that_is_removed_is_named_and_the_run_goes_on(own_rig, numbered):
    with own_rig.cluster().train(model=COUNTING, data=numbered, epochs=ENDLESS, link="100mbit") as run:
        worker = run.wait_until_busy()[0]
        own_rig.docker.api.kill(f"{own_rig.project}-switch")
        await_event(run, "link-lost", None)
        await_work(run, worker)
    assert_exact(run.folder)


@pytest.mark.long
@pytest.mark.measures_load  # the script must start, and then fill the link, before its timeout
@pytest.mark.parametrize(
    ("script", "options", "role"),
    [
        (REPOSITORY / "examples" / "slow_lookup.py", {}, "ps"),
        (REPOSITORY / "tests" / "cases" / "mirrored_dense_gradient.py", {"on": "workers"}, "worker"),
    ],
    ids=["chief", "workers"],
)
def test_a_full_link_is_named_and_loses_no_heartbeat(docker_rig, script, options, role):
    run = docker_rig.cluster().run(script, link="50mbit", timeout_seconds=45, **options)
    result = run.wait()
    origins = json.loads((run.folder / "timeline.json").read_text())["profile"]["origins"]
    assert any(origin["where"] for origin in origins.values()), "a step that outlasts a trace has its lines too"
    assert not any(kind.endswith("-lost") or kind == "hang" for kind, _ in events(result))
    findings = {finding.code: finding for finding in result.findings}
    assert findings.keys() <= {"exchange-bound", "large-transfer"}
    finding = findings["exchange-bound"]
    assert finding.node in docker_rig.node_names(role)
    assert f"50 Mbit/s link of {finding.node} is saturated" in finding.evidence


@pytest.mark.long
def test_auto_lengthens_async_chunks_on_a_slow_link(docker_rig, full_size_data, capsys):
    run = docker_rig.cluster().train(data=full_size_data, link="50mbit")
    assert run.wait().status == "finished"
    said = capsys.readouterr().err
    assert "workers will do it less often" in said and "to the workers takes about 15 s" in said
    timeline = json.loads((run.folder / "timeline.json").read_text())
    steps = run.wait().examples / 64 / sum(time["chunks"] for time in timeline["worker_times"].values())
    usual, longest, _ = timeline["chunk_bounds"]
    assert usual < steps <= longest


def test_a_runtime_that_cannot_shape_says_so(rig, points):
    refused = rig.tfrig("train", "--data", points, "--link", "1gbit", env={"TFRIG_RUNTIME": "local"}, status=2)
    assert "--link needs Docker" in refused.stderr


@pytest.mark.long
def test_a_container_of_another_project_on_the_network_is_named(own_rig, points):
    own_rig.cluster().up()
    image, (network,) = own_rig.containers("ps")[0].image, own_rig.networks()
    other = own_rig.docker.containers.run(image, entrypoint=["sleep", "600"], network=network.name, detach=True)
    try:
        assert f"cannot reach {other.name}" in own_rig.tfrig("train", "--data", points, "--link", "1gbit").stderr
    finally:
        other.remove(force=True)


@pytest.mark.long
@pytest.mark.parametrize("withheld", ["cap_add", "devices"])
def test_an_engine_that_withholds_what_links_need_is_named_and_nothing_is_left(docker_rig, monkeypatch, withheld):
    settings = link._settings
    monkeypatch.setattr(link, "_settings", lambda project: settings(project) | {withheld: []})
    with pytest.raises(TfrigError, match=r"--link could not be set up: .* /dev/net/tun and NET_ADMIN"):
        docker_rig.cluster().run(CLIENT, on="workers", link="1gbit").wait()
    assert_no_links(docker_rig)


@pytest.mark.long
def test_nodes_with_ipv6_are_refused_since_it_would_bypass_the_links(own_rig, points):
    own_rig.cluster().up()
    (ps,) = own_rig.containers("ps")
    addresses = IPAMConfig(pool_configs=[IPAMPool(f"fd74:{ps.id[:4]}:{ps.id[4:8]}::/64")])  # no other run's subnet
    try:
        network = own_rig.docker.networks.create(
            f"{own_rig.project}-6", ipam=addresses, enable_ipv6=True, internal=True
        )
    except APIError as error:
        pytest.skip(f"needs an engine with IPv6: {error.explanation}")
    try:
        network.connect(ps)
        refused = own_rig.tfrig("train", "--data", points, "--link", "1gbit", status=2)
        assert "IPv4 only" in refused.stderr
        assert_no_links(own_rig)
    finally:
        own_rig.cluster().down()
        network.remove()
