"""The rows of the report's tables, as text and bar lengths. No table grows with the length of a run."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from tfrig.common.record import Result, name_order
from tfrig.common.timeline import OpCost, Timeline
from tfrig.host.text import format_bytes, format_number
from tfrig.report.summary import work_by_worker

WEIGHTS_SHOWN = 40
OPS_SHOWN = 5


class Row(NamedTuple):
    """``bar`` has the parts of a stacked bar: a colour's name, and a share of the full width."""

    name: str
    bar: Sequence[tuple[str, float]]
    cells: Sequence[str]


def format_seconds(seconds: float) -> str:
    for size, unit, least in ((3600, "h", 7200), (60, "min", 300), (1, "s", 0.1), (1e-3, "ms", 1e-3)):
        if seconds >= least:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds * 1e6:.0f} µs" if seconds else "0 s"


def key_figures(result: Result) -> list[tuple[str, str]]:
    figures = (
        ("test accuracy", result.test_accuracy, "{:.2%}".format),
        ("examples/s", result.examples_per_second, format_number),
        ("script" if "script" in result.config else "training", result.train_seconds, format_seconds),
        ("set-up", result.setup_seconds, format_seconds),
    )
    return [(label, write(value)) for label, value, write in figures if value is not None]


def share_rows(result: Result) -> list[Row]:
    work = work_by_worker(result)
    total = sum(amount or 0 for amount in work.values())
    if not total:
        return []
    most = max(amount or 0 for amount in work.values())
    spec = ",.0f" if result.examples else ",.1f"
    return [
        Row(name, [], ["not measured", ""])
        if amount is None
        else Row(name, [("worker", amount / most)], [format(amount, spec), f"{amount / total:.1%}"])
        for name, amount in work.items()
    ]


def time_rows(timeline: Timeline) -> list[Row]:
    rows = []
    for name in sorted(timeline.worker_times, key=name_order):
        time = timeline.worker_times[name]
        parts = {"compute": time.compute_seconds, "exchange": time.exchange_seconds, "waiting": time.waiting_seconds}
        if total := sum(parts.values()):
            bar = [(part, seconds / total) for part, seconds in parts.items()]
            rows.append(Row(name, bar, [*(f"{share:.0%}" for _, share in bar), format_seconds(total)]))
    return rows


def ps_rows(result: Result) -> list[Row]:
    """The bar is the traffic, which a script's run has too."""
    servers = [node for node in result.nodes if node.role == "ps"]
    figures = [(node.variable_bytes, node.rx_bytes, node.tx_bytes) for node in servers]
    if all(figure is None for own in figures for figure in own):
        return []
    most = max((rx or 0) + (tx or 0) for _, rx, tx in figures) or 1
    return [
        Row(
            node.name,
            [(part, size / most) for part, size in (("in", node.rx_bytes), ("out", node.tx_bytes)) if size],
            [format_bytes(figure) for figure in own],
        )
        for node, own in zip(servers, figures, strict=True)
    ]


def weight_rows(timeline: Timeline) -> list[tuple[str, str, list[str]]]:
    """Name, size and holders of the largest weights, then of all the rest together."""
    weights = sorted(timeline.weights.items(), key=lambda weight: -sum(weight[1].values()))
    if len(weights) > WEIGHTS_SHOWN + 1:
        rest: dict[str, int] = {}
        for _, holders in weights[WEIGHTS_SHOWN:]:
            for task, size in holders.items():
                rest[task] = rest.get(task, 0) + size
        weights[WEIGHTS_SHOWN:] = [(f"{len(weights) - WEIGHTS_SHOWN:,} smaller weights", rest)]
    return [
        (
            name,
            format_bytes(sum(holders.values())),
            [
                task if len(holders) == 1 else f"{task} ({format_bytes(holders[task])})"
                for task in sorted(holders, key=name_order)
            ],
        )
        for name, holders in weights
    ]


def op_rows(timeline: Timeline) -> list[tuple[str, str, str, list[tuple[str, str]]]]:
    """Each task and device with its number of ops, their time, and the costliest, with their lines where known."""
    tasks: dict[str, list[OpCost]] = {}
    for cost in sorted(timeline.ops, key=lambda cost: -cost.seconds):
        tasks.setdefault(" ".join(filter(None, [cost.task, cost.device])), []).append(cost)

    def costliest(costs: list[OpCost]) -> list[tuple[str, str]]:
        seconds: Counter[str] = Counter()
        for cost in costs:
            origin = timeline.profile.origins.get(cost.name or "")
            seconds.update({cost.op + (f" at {origin.where}" if origin and origin.where else ""): cost.seconds})
        return [(label, format_seconds(time)) for label, time in seconds.most_common(OPS_SHOWN)]

    return [
        (
            task,
            format_number(sum(cost.count for cost in costs)),
            format_seconds(sum(cost.seconds for cost in costs)),
            costliest(costs),
        )
        for task, costs in sorted(tasks.items(), key=lambda item: name_order(item[0]))
    ]


def setting_rows(results: Sequence[Result]) -> list[tuple[str, list[str]]]:
    """Each setting and version, with its value in every run."""
    runs = [
        {"run": r.id, "runtime": r.runtime, "dataset": r.dataset, **r.config}
        | {f"{name} version": version for name, version in r.versions.items()}
        | {"weights_sha256": r.weights_sha256}
        for r in results
    ]
    names = dict.fromkeys(name for run in runs for name, value in run.items() if value not in (None, []))
    return [(name, [_setting(run.get(name)) for run in runs]) for name in names]


def _setting(value: object) -> str:
    if value is None:
        return "-"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
