import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tfrig.common.cluster_spec import Endpoint, as_strings, parse_spec
from tfrig.common.errors import InputError
from tfrig.plan.server_plan import plan_server, read_spec

EXPECTED = {"worker": {0: "a:2500", 1: "b:2501"}, "ps": {0: "c:2222"}}
CLUSTER = {"worker": ["a:2500", "b:2501"], "ps": ["c:2222"]}
seeded = settings(derandomize=True, max_examples=100, deadline=None, database=None)


def tf_config(kind="worker", index=0):
    return json.dumps({"cluster": CLUSTER, "task": {"type": kind, "index": index}})


@pytest.mark.parametrize(
    "text",
    [
        "worker|a:2500;b:2501,ps|c:2222",
        " worker | grpc://a:2500 ; B:2501 ; ,\r\n ps|c:2222\n",
        json.dumps(CLUSTER),
        "\ufeff" + json.dumps({"cluster": CLUSTER}, indent=2),
        tf_config(),
        '{"worker": {"1": " grpc://b:2501 ", "0": "a:2500"}, "ps": ["c:2222"]}',
    ],
)
def test_every_form_gives_the_same_cluster(text):
    assert as_strings(parse_spec(text).jobs) == EXPECTED


def test_an_index_may_be_a_string_and_a_job_sparse():
    assert parse_spec(tf_config(index="1")).index == 1
    spec = parse_spec('{"cluster": {"worker": {"7": "[::1]:9"}}, "task": {"type": "worker", "index": 7}}')
    assert (spec.jobs, spec.index) == ({"worker": {7: Endpoint("::1", 9)}}, 7)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("worker|192.168.555.254:2500", ["192.168.555.254:2500", "0 to 255"]),
        ("worker|a:1;b:70000", ["b:70000", "worker 1", "65535"]),
        ("worker|a", ["'a'", "no port", "a:2222"]),
        ("worker|a:1,ps|A:1", ["worker 0 and ps 0", "a:1"]),
        ("worker|localhost:1;127.0.0.1:1", ["worker 0 and worker 1"]),
        ("worker|a:1,b:2", ["'b:2'", "a:2500;b:2501"]),
        ('{"master": ["a:1"]}', ["chief"]),
        (tf_config("master"), ["chief"]),
        ("{'worker': ['a:1']}", ['Write {"worker": ["a:1"]}']),
        ('{"worker": "a:1"}', ['"worker": ["a:1"]']),
        ('{"worker": ["a:1"], "worker": ["b:1"]}', ["twice"]),
        (tf_config(index=2), ["no worker 2", "0, 1"]),
        (tf_config(index="one"), ["'one'", "such as 1"]),
        (tf_config("wroker"), ["'wroker'", "worker or ps"]),
        ("", ["no task"]),
    ],
)
def test_a_wrong_spec_gets_one_line_with_the_correction(text, words):
    with pytest.raises(InputError) as refusal:
        parse_spec(text)
    assert "\n" not in str(refusal.value)
    assert all(word in str(refusal.value) for word in words), refusal.value


hosts = st.from_regex(r"[a-k][a-z0-9-]{0,8}(\.[a-z]{1,4})?", fullmatch=True) | st.ip_addresses().map(str)


@seeded
@given(st.lists(st.builds(Endpoint, hosts, st.integers(1, 65535)), min_size=2, max_size=6, unique=True), st.data())
def test_any_cluster_survives_both_notations(endpoints, data):
    cut = data.draw(st.integers(1, len(endpoints) - 1))
    jobs = {"ps": endpoints[:cut], "worker": endpoints[cut:]}
    old_form = ",".join(f"{job}|{';'.join(map(str, tasks))}" for job, tasks in jobs.items())
    as_json = json.dumps({job: [f"grpc://{task}" for task in tasks] for job, tasks in jobs.items()})
    assert parse_spec(old_form).jobs == parse_spec(as_json).jobs == {j: dict(enumerate(t)) for j, t in jobs.items()}


keys = st.sampled_from(["cluster", "task", "type", "index", "worker", "0", "²", ""])
leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["a:1", "worker", "a:²", "[:1"])
documents = st.recursive(leaves, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=3))


@seeded
@given(st.text("ab1.:;,|[]{}'\" ") | st.dictionaries(keys, documents).map(json.dumps))
def test_anything_else_is_a_valid_cluster_or_an_input_error(text):
    try:
        spec = parse_spec(text)
    except InputError as error:
        assert "\n" not in str(error)
    else:
        assert parse_spec(json.dumps(as_strings(spec.jobs))).jobs == spec.jobs


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_spec_file_reads_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "spec.json").write_text(json.dumps(CLUSTER, indent=1), encoding, newline="\r\n")
    assert as_strings(read_spec(str(tmp_path / "spec.json")).jobs) == EXPECTED


def test_a_servers_flags_win_over_tf_config(monkeypatch):
    monkeypatch.setenv("TFRIG_AGENT_SECRET", "made-up")
    monkeypatch.setenv("TF_CONFIG", tf_config(index=1))
    assert plan_server(None, None, None)[1] == 2501
    launch, port = plan_server(None, "ps", "0")
    assert (launch.job, launch.index, launch.cluster, port) == ("ps", 0, EXPECTED, 2222)
    assert plan_server(None, "ps", None)[1] == 2222


@pytest.mark.parametrize("spec", ["worker|a:2222;a:3222", "worker|a:65000"])
def test_a_server_whose_agent_can_have_no_port_is_refused(spec):
    with pytest.raises(InputError, match="for its agent"):
        plan_server(spec, "worker", "0")


@pytest.mark.parametrize("other", ["a", "10.0.0.2", "[fd00::2]", "0.0.0.0", "localhost.example"])
@pytest.mark.parametrize("secret", [None, ""])
def test_a_spec_that_leaves_loopback_needs_the_secret(monkeypatch, other, secret):
    monkeypatch.delenv("TFRIG_AGENT_SECRET", raising=False)
    if secret is not None:
        monkeypatch.setenv("TFRIG_AGENT_SECRET", secret)
    assert plan_server("worker|localhost:2500;127.0.0.2:2500;[::1]:2501", "worker", "0")[1] == 2500
    with pytest.raises(InputError, match="Set TFRIG_AGENT_SECRET"):
        plan_server(f"worker|localhost:2500,chief|{other}:2500", "worker", "0")


def test_allow_takes_addresses_and_networks():
    launch, _ = plan_server("worker|localhost:2500", "worker", "0", ["10.0.0.7", " 10.1.0.0/16", "fd00::/8"])
    assert launch.allowed_networks == ["10.0.0.7/32", "10.1.0.0/16", "fd00::/8"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not an IP address"),
        ("laptop", "not an IP address"),
        ("10.0.0.0/33", "not an IP address"),
        ("10.0.0.7/8", "or 10.0.0.0/8"),
    ],
)
def test_allow_refuses_what_is_no_network_or_is_ambiguous(text, message):
    with pytest.raises(InputError, match=message):
        plan_server("worker|localhost:2500", "worker", "0", [text])
