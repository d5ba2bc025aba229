"""The work is spread, as Docker and the kernel see it."""

import pytest

from rig import ENDLESS, SCRIPTS, assert_even, eventually
from tfrig import assert_balanced
from tfrig.common.topology import read_topology

pytestmark = pytest.mark.usefixtures("full_size_data")


@pytest.mark.skipif(len({cpu.core for cpu in read_topology()}) < 2, reason="needs two cores")
def test_each_worker_does_an_even_share_on_its_own_cpus_and_both_ps_carry_traffic(rig):
    with rig.cluster(workers=2, ps=2).train(epochs=ENDLESS) as run:
        run.wait_until_busy()
        cpu_sets = rig.cpu_sets("worker")
        ps = rig.containers("ps") if rig.docker else []
        before = [rig.stats(container)["networks"]["eth0"] for container in ps]
        used = rig.cpu_seconds_over(10)
        after = [rig.stats(container)["networks"]["eth0"] for container in ps]
    result = run.wait()

    first, second = cpu_sets.values()
    assert not set(first) & set(second)
    assert {node.name: node.cpus for node in result.nodes if node.role == "worker"} == cpu_sets
    assert_even(used)
    assert min(used.values()) > 1
    assert_balanced(result)
    assert sum(node.examples or 0 for node in result.nodes) == result.examples
    assert [node.variable_bytes for node in result.nodes if node.role == "ps"] == [203_540, 203_540]
    for direction in ("rx_bytes", "tx_bytes") if rig.docker else ():
        moved = {i: end[direction] - start[direction] for i, (start, end) in enumerate(zip(before, after, strict=True))}
        assert_even(moved)
        assert min(moved.values()) > 10 * 203_540


def test_the_balance_checks_fail_when_one_worker_gets_no_work(rig):
    with rig.cluster(workers=2, ps=2).run(SCRIPTS / "one_worker.py", "600") as run:
        eventually((run.folder / "working").exists, "the script to start its work")
        used = rig.cpu_seconds_over(10)
    with pytest.raises(AssertionError, match="uneven"):
        assert_even(used)
    with pytest.raises(AssertionError, match=r"(?s)uneven.*CPU s"):
        assert_balanced(run.wait())
    first, second = used
    assert [(f.code, f.node) for f in run.wait().findings] == [("not-distributed", first), ("idle-worker", second)]


def test_a_third_worker_gets_work_after_scale_is_edited(docker_rig):
    rig = docker_rig
    rig.cluster(workers=2, ps=1).up()
    before = {container.id for container in rig.containers()}
    rig.edit(workers=3)
    with rig.cluster(workers=None, ps=None).train(epochs=ENDLESS) as run:
        assert len(run.wait_until_busy()) == 3
        used = rig.cpu_seconds_over(10)
    assert before < {container.id for container in rig.containers()}
    assert len(used) == 3
    assert_even(used)
    assert_balanced(run.wait())
    workers = [node.cpus for node in run.wait().nodes if node.role == "worker"]
    shared = len({cpu for cpus in workers for cpu in cpus}) < sum(map(len, workers))
    assert [finding.code for finding in run.wait().findings] == (["shared-cores"] if shared else [])
