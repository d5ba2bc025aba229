"""What `up` decides from the flags, the Compose file and the cluster's last state."""

from tfrig.plan.compose_file import PACKAGED, read_compose_file
from tfrig.plan.request import Shape
from tfrig.runtimes.docker.containers import Container
from tfrig.runtimes.docker.stack import State, decide

FILE = read_compose_file(PACKAGED)
BEFORE = State(
    scales=FILE.scales,
    cpuset=FILE.cpuset,
    container_numbers={"ps": [1, 2], "worker": [1, 2, 3]},
    settings_sha256="older",
    cpus="0-1",
    variables={"TFRIG_USER": "1:1"},
)


def nodes(ps, workers):
    numbered = [("ps", number) for number in ps] + [("worker", number) for number in workers]
    return [Container(f"{role}{n}", f"{role}-{n}", role, n, "running", "Up", ("net",)) for role, n in numbered]


def test_a_cluster_that_is_down_follows_the_file_and_has_no_run():
    desired = decide(Shape(), FILE, State(), [], during_run=True)
    assert (desired.counts, desired.messages) == (FILE.scales, [])
    assert desired.was_down and not desired.during_run


def test_a_flag_wins_and_earlier_flags_last():
    desired = decide(Shape(workers=5), FILE, BEFORE, nodes([1, 2], [1, 2, 3]), during_run=False)
    assert (desired.counts, desired.state.cpus, desired.messages) == ({"ps": 2, "worker": 5}, "0-1", [])
    assert desired.state.settings_sha256 == FILE.settings_sha256


def test_scaling_down_by_hand_stays_but_a_lost_node_comes_back():
    desired = decide(Shape(), FILE, BEFORE, nodes([1], [1, 3]), during_run=False)
    assert desired.counts == {"ps": 1, "worker": 3}
    assert desired.messages == ["ps was scaled down to 1 by hand, so tfrig keeps that. Undo it with --ps 2."]


def test_a_run_keeps_its_ps_and_the_settings_of_its_containers():
    desired = decide(Shape(), FILE, BEFORE, nodes([1], [1, 2, 3]), during_run=True)
    assert (desired.counts["ps"], desired.state.settings_sha256) == (2, "older")
    assert desired.state.variables == BEFORE.variables
