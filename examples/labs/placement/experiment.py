"""I started three nodes and only one works."""

import json
from pathlib import Path

SCRIPT = Path(__file__).with_name("softmax.py")


def ops_of_a_step(run):
    """For each worker, the ops that the run's op traces saw there again and again, without those that only relay."""
    traced = json.loads((run.folder / "timeline.json").read_text())["ops"]
    steps = [op for op in traced if op["count"] >= 5 and op["op"] not in ("_Send", "Const", "NoOp", "Identity")]
    workers = [node.name for node in run.wait().nodes if node.role == "worker"]
    return [sum(op["task"] == name for op in steps) for name in workers]


def show(run):
    """Print and return each worker's share of the CPU time, and how many of a step's ops it ran."""
    used = [node.cpu_seconds for node in run.wait().nodes if node.role == "worker"]
    shares, ops = [seconds / sum(used) for seconds in used], ops_of_a_step(run)
    for index, share in enumerate(shares):
        print(f"  node {index} (worker {index + 1}): {ops[index]:3} ops of a step, {share:4.0%} of the run's CPU time")
    return shares, ops


def experiment(lab):
    def softmax(*flags, ps=0):
        return lab.cluster(workers=3, ps=ps).run(SCRIPT, str(lab.mnist), *flags, volumes=[f"{lab.mnist}:ro"])

    yield "master 0", (run := softmax("--masters", "0"))
    _, ops = show(run)
    assert ops[0] > 0 == ops[1] == ops[2], "node 0 should run every op"
    print("No op names a device, so they all run on one task.")
    lab.expect("not-distributed" in [finding.code for finding in run.wait().findings], "the finding is missing")

    if not lab.small:
        yield "master 1", (run := softmax("--masters", "1"))
        _, ops = show(run)
        assert ops[1] > 0 == ops[0] == ops[2], "a master should prefer its own device"
        print("Another master only moves the problem: it prefers its own device.")

        # Sent a cluster, a master sees every task alike, and takes the first by name.
        yield "1 relays", (run := softmax("--masters", "1", "--send-cluster"))
        _, ops = show(run)
        assert ops[0] > 0 == ops[1] == ops[2], "node 1 should only relay"
        print("Node 1 looks busy, but it runs no op. Its CPU time goes into relaying each batch to node 0.")

        yield "1 and 2 relay", (run := softmax("--masters", "1", "2", "--send-cluster"))
        shares, ops = show(run)
        assert ops[0] > 0 == ops[1] == ops[2], "node 0 should run every op"
        lab.expect(shares[0] == max(shares), "node 0 did not use the most CPU time")
        print("All three look busy now, and still node 0 runs every op, for both clients.")

    yield "device setter", (run := softmax("--masters", "0", "1", "2", "--replicas", ps=1))
    shares, ops = show(run)
    assert min(ops) > 0, "each node should run a replica"
    print("The cure: the variables are on the ps, and each node runs the ops of its own replica.")
    lab.expect(ops[0] == ops[1] == ops[2], "the traces did not show the same ops on every node")
    lab.expect(max(shares) < 1.7 * min(shares), "the nodes' CPU times were uneven")

    if not lab.small:
        yield "tfrig train", (run := lab.cluster(workers=3, ps=1).train(model="softmax", data=lab.mnist, mode="sync"))
        assert run.wait().status == "finished", "the training failed"
        assert all(node.examples for node in run.wait().nodes if node.role == "worker"), "a worker did nothing"
