"""It finishes and the loss falls, but is it right?"""

import json
from pathlib import Path

SCRIPT = Path(__file__).with_name("train.py")
#: Each fault of the script's, with the check that catches it and its cure.
FAULTS = {
    "chief-only": ("replicas-differ", "Every worker now assigns the pretrained weights."),
    "no-shard": ("duplicate-data", "Each worker now reads a shard of its own."),
    "mean": ("loss-scale", "The loss is now divided by the global batch."),
}


def judge(run, faults):
    """Print each worker's error, and assert that exactly the checks of these faults failed."""
    errors = [json.loads((run.folder / f"error-{index}.json").read_text()) for index in (0, 1)]
    print(f"  The mean squared error is {errors[0]:.3f} on worker 0, and {errors[1]:.3f} on worker 1.")
    failed = {check.name for check in run.wait().checks if check.status == "failed"}
    assert failed == {FAULTS[fault][0] for fault in faults}, f"the checks that failed were {sorted(failed)}"


def experiment(lab):
    cluster = lab.cluster(workers=2, ps=0)
    faults = list(FAULTS)
    yield "three faults", (run := cluster.check(SCRIPT, *faults, on="workers"))
    judge(run, faults)

    while faults:
        cured = faults.pop(0)
        print(f"\n{FAULTS[cured][1]}")
        if not (lab.small and faults):
            yield f"{FAULTS[cured][0]} fixed", (run := cluster.check(SCRIPT, *faults, on="workers"))
            judge(run, faults)
