"""2,000 variables take for ever to initialise; what about 200 workers?"""

import json
from pathlib import Path

from matplotlib.figure import Figure

HERE = Path(__file__).parent
PARTS = ("graph building", "transfer", "initialisation")


def show(run):
    """Print and return the script's measurements, by the number of variables."""
    rows = {row["variables"]: row for row in json.loads((run.folder / "times.json").read_text())}
    for count, row in rows.items():
        parts = ", ".join(f"{part} {row[part]:.2f}" for part in PARTS)
        print(f"  {count:6,} variables, {row['ops']:6,} ops: {row['seconds']:.2f} s ({parts})")
    return rows


def slow_start(run):
    return next((finding.evidence for finding in run.wait().findings if finding.code == "slow-start"), "")


def experiment(lab):
    cluster = lab.cluster(workers=2, ps=2)
    sides = ["5", "10"] if lab.small else ["10", "22", "32", "45"]  # N groups of N

    yield "separate", (run := cluster.run(HERE / "create.py", "separate", *sides))
    separate = show(run)
    lab.expect(lab.small or "variable creation" in slow_start(run), "the slow start was not found")

    if not lab.small:
        yield "a late node", (run := cluster.run(HERE / "late_node.py", on="all"))
        assert run.wait().status == "finished", "the script failed"
        lab.expect("A late node" in slow_start(run), "the late node was not told apart")

    yield "packed", (run := cluster.run(HERE / "create.py", "packed", *sides, "200"))
    packed, most = show(run), max(separate)
    assert len({row["ops"] for row in packed.values()}) == 1, "the packed graph should not grow with the count"
    gain = separate[most]["seconds"] / packed[most]["seconds"]
    print(f"\nPacked, {most:,} variables are ready {gain:.0f} times sooner.")
    lab.expect(lab.small or gain >= 50, f"packing was only {int(gain)} times as fast")
    lab.expect(lab.small or packed[40_000]["seconds"] < 2, "40,000 packed variables took over 2 s")

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.stackplot(list(separate), *([row[part] for row in separate.values()] for part in PARTS), labels=PARTS)
    axes.plot(list(separate), [packed[count]["seconds"] for count in separate], "ko-", label="packed, all three")
    axes.set(xlabel="variables", ylabel="seconds until the session is ready")
    axes.legend(loc="upper left")
    figure.savefig(lab.folder / "variables.png")
    print(f"The plot is {lab.folder / 'variables.png'}.")
