"""My 24 cores average 5, in waves."""

import json
from pathlib import Path

import numpy as np

SCRIPT = Path(__file__).with_name("train.py")
MAX_REPLICAS = 16


def show(run):
    """Print and return what the script measured, with the mean use of the cores over its epochs."""
    result, measured = run.wait(), json.loads((run.folder / "measured.json").read_text())
    span = result.setup_seconds + np.array([measured["start"], measured["end"]])
    samples = json.loads((run.folder / "timeline.json").read_text())["samples"].values()
    used = sum(np.diff(np.interp(span, *np.array([row[:2] for row in rows], float).T))[0] for rows in samples)
    cores, seconds = len({cpu for node in result.nodes for cpu in node.cpus}), measured["end"] - measured["start"]
    measured |= {"cores": cores, "use": used / seconds / cores, "rate": measured["examples"] / seconds}
    print(f"  {measured['use']:.0%} mean use of {cores} cores, {measured['rate']:,.0f} examples/s")
    print(f"  an epoch takes {seconds / measured['epochs']:.1f} s; {measured['accuracy']:.0%} of digits right")
    for op, share in measured["ops"]:
        print(f"  {share:4.0%} of a step's op time is {op}")
    return measured


def reviewing_threads(run):
    return set(json.loads((run.folder / "measured.json").read_text())["review_threads"])


def experiment(lab):
    def train(cluster, on):
        return cluster.run(SCRIPT, str(lab.mnist), "6" if lab.small else "10", on=on, volumes=[f"{lab.mnist}:ro"])

    yield "one process", (run := train(lab.cluster(), "single"))
    waves = show(run)
    assert reviewing_threads(run) == {"main"}, "the comparisons should block the training loop"
    lab.expect("serial-phase" in [finding.code for finding in run.wait().findings], "no saw-tooth was found")

    yield "pinned replicas", (run := train(lab.cluster(workers=min(waves["cores"], MAX_REPLICAS)), "chief"))
    steady = show(run)
    assert (steady["examples"], steady["reviews"]) == (waves["examples"], waves["reviews"]), "the work differs"
    assert reviewing_threads(run) == {"other"}, "the comparisons should run in background threads"
    lab.expect("serial-phase" not in [finding.code for finding in run.wait().findings], "a saw-tooth is still there")
    lab.expect(lab.small or steady["use"] >= 0.9, f"the cores were only {int(100 * steady['use'])}% used")
    lab.expect(lab.small or steady["rate"] > waves["rate"], "the replicas were no faster")
