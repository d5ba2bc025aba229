"""The contents of the report's tables and flame graphs, as text and bar lengths. None grows with a run's length."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from tfrig.common.chief import node_label
from tfrig.common.profile import ALL_WORKERS
from tfrig.common.result import Result, format_speed, name_order
from tfrig.common.stacks import DOING, Activity
from tfrig.common.text import UNKNOWN, format_bytes, format_number, format_seconds, table
from tfrig.common.timeline import OpCost, Timeline
from tfrig.findings.step_time import shares_by_worker
from tfrig.findings.view import View
from tfrig.report.summary import has_examples_as_work, settings, work_by_worker
from tfrig.report.verdict import whole_percents

T = TypeVar("T")

WEIGHTS_SHOWN = 40
OPS_SHOWN = 5
LINES_SHOWN = 6
NODES_SHOWN = 8
ROUTES_SHOWN = 12
TENSORS_SHOWN = 3
#: A box with a smaller share of a flame graph would be under two pixels wide.
MIN_BOX_WIDTH = 0.002


class Row(NamedTuple):
    """A row of a table with a stacked bar."""

    name: str
    #: The bar's parts, each a colour of page.css and a share of the full width.
    bar: Sequence[tuple[str, float]]
    cells: Sequence[str]


def _largest(amounts: Mapping[T, float], count: int) -> list[tuple[T, float]]:
    return sorted(amounts.items(), key=lambda item: item[1], reverse=True)[:count]


# What every run has


def key_figures(result: Result) -> list[tuple[str, str]]:
    """Return the labels and values under the headline."""
    figures = (
        ("test accuracy", result.test_accuracy, "{:.2%}".format),
        ("examples/s", result.examples_per_second, format_number),
        ("steps/s", result.steps_per_second, format_speed),
        ("script" if "script" in result.config else "training", result.train_seconds, format_seconds),
        ("set-up", result.setup_seconds, format_seconds),
    )
    return [(label, to_text(value)) for label, value, to_text in figures if value is not None]


def share_rows(result: Result) -> list[Row]:
    """Return each worker's share of the work."""
    work = work_by_worker(result)
    total = sum(amount or 0 for amount in work.values())
    if not total:
        return []
    most = max(amount or 0 for amount in work.values())
    number_format = ",.0f" if has_examples_as_work(result) else ",.1f"
    rows = []
    for name, amount in work.items():
        if amount is None:
            rows.append(Row(name, [], ["not measured", ""]))
        else:
            cells = [format(amount, number_format), f"{amount / total:.1%}"]
            rows.append(Row(name, [("worker", amount / most)], cells))
    return rows


def time_rows(run: View) -> list[Row]:
    """Return where each worker's time went while it trained."""
    by_worker = shares_by_worker(run)
    rows = []
    for name in sorted(by_worker, key=name_order):
        shares = by_worker[name]
        bar = list(zip(shares._fields, shares, strict=True))
        rows.append(Row(node_label(run.result, name), bar, [f"{percent}%" for percent in whole_percents(shares)]))
    return rows


def ps_rows(result: Result) -> list[Row]:
    """Return the weights and traffic of each ps. The bar is the traffic, which is known for scripts too."""
    figures = {
        node.name: (node.variable_bytes, node.rx_bytes, node.tx_bytes) for node in result.nodes if node.role == "ps"
    }
    if all(sizes == (None, None, None) for sizes in figures.values()):
        return []
    most_traffic = max((received or 0) + (sent or 0) for _, received, sent in figures.values()) or 1
    rows = []
    for name, (weights, received, sent) in figures.items():
        bar = [(colour, size / most_traffic) for colour, size in (("in", received), ("out", sent)) if size]
        rows.append(Row(name, bar, [format_bytes(size) for size in (weights, received, sent)]))
    return rows


def weight_rows(result: Result, timeline: Timeline) -> list[tuple[str, str, list[str]]]:
    """Return the name, size and tasks of the largest weights, and then of all the rest together."""
    weights = sorted(timeline.weights.items(), key=lambda weight: sum(weight[1].values()), reverse=True)
    smaller = weights[WEIGHTS_SHOWN:]
    if len(smaller) > 1:
        rest: dict[str, int] = defaultdict(int)
        for _, bytes_by_task in smaller:
            for task, size in bytes_by_task.items():
                rest[task] += size
        weights = [*weights[:WEIGHTS_SHOWN], (f"{len(smaller):,} smaller weights", rest)]

    rows = []
    for name, bytes_by_task in weights:
        tasks = sorted(bytes_by_task, key=name_order)
        labels = [node_label(result, task) for task in tasks]
        if len(tasks) > 1:
            labels = [f"{node_label(result, task)} ({format_bytes(bytes_by_task[task])})" for task in tasks]
        rows.append((name, format_bytes(sum(bytes_by_task.values())), labels))
    return rows


def op_rows(result: Result, timeline: Timeline) -> list[tuple[str, str, str, list[tuple[str, str]]]]:
    """Return each task and device with its number of ops, their time, and the costliest of them."""
    by_task: dict[str, list[OpCost]] = defaultdict(list)
    for cost in sorted(timeline.ops, key=lambda cost: cost.seconds, reverse=True):
        label = node_label(result, cost.task)
        by_task[f"{label} {cost.device}" if cost.device else label].append(cost)

    rows = []
    for task in sorted(by_task, key=name_order):
        costs = by_task[task]
        count = format_number(sum(cost.count for cost in costs))
        time = format_seconds(sum(cost.seconds for cost in costs))
        rows.append((task, count, time, _costliest_ops(timeline, costs)))
    return rows


def _costliest_ops(timeline: Timeline, costs: Sequence[OpCost]) -> list[tuple[str, str]]:
    """Return the kinds of op that took longest, by the source line that made them where that is known."""
    seconds: dict[str, float] = defaultdict(float)
    for cost in costs:
        origin = timeline.profile.origins.get(cost.name or "")
        label = f"{cost.op} at {origin.where}" if origin and origin.where else cost.op
        seconds[label] += cost.seconds
    return [(label, format_seconds(time)) for label, time in _largest(seconds, OPS_SHOWN)]


def setting_rows(results: Sequence[Result]) -> list[tuple[str, list[str]]]:
    """Return each setting and version that any run has, with its value in every run."""
    runs = [{"run": result.id, **settings(result), "weights_sha256": result.weights_sha256} for result in results]
    names = dict.fromkeys(name for run in runs for name, value in run.items() if value)
    return [(name, [run.get(name) or UNKNOWN for run in runs]) for name in names]


# What a script's sampled stacks and op traces show


class HotLine(NamedTuple):
    """A line of the user's code, with its share of the sampled time."""

    where: str
    source: str
    doing: str
    colour: str
    share: float
    on_main: bool


class Box(NamedTuple):
    """A box of a flame graph. ``left`` and ``width`` are shares of the whole width."""

    depth: int
    left: float
    width: float
    label: str
    title: str
    colour: str


class Route(NamedTuple):
    """The tensors that one task sends to another."""

    source: str
    target: str
    rate: str
    #: Its traffic, as a share of the busiest route's.
    weight: float
    tensors: list[str]


class _Level(NamedTuple):
    """One level of a sampled stack: its thread, a frame, or what the innermost frame was doing."""

    label: str
    detail: str
    colour: str


def _activity_colour(activity: Activity) -> str:
    if activity in ("step", "serve"):
        return "compute"
    if activity in ("fetch", "collective", "mirror", "connect", "wait", "queue", "input"):
        return "waiting"
    if activity in ("import", "variables", "tracing", "save", "eager", "exit"):  # TensorFlow's Python
        return "out"
    return "python"  # the user's Python


def _doing(activity: Activity, library: Sequence[str]) -> str:
    return f"{DOING[activity]}, in {' > '.join(library)}" if library else DOING[activity]


def _script_nodes(run: View) -> list[str]:
    """Return the nodes whose stacks are shown. Those that a finding names come first."""
    named = {finding.node for finding in run.result.findings}
    return sorted(run.profile.scripts, key=lambda name: (name not in named, name_order(name)))[:NODES_SHOWN]


def hot_lines(run: View) -> dict[str, list[HotLine]]:
    """Return each node's busiest lines while the script trained or, if it hardly did, over the whole script."""
    span = run.training if run.training.seconds >= 1 else run.whole
    by_node: dict[str, list[HotLine]] = {}
    for name in _script_nodes(run):
        for main, count in ((True, LINES_SHOWN), (False, LINES_SHOWN // 2)):
            for line in run.profile.lines(name, span, main=main, by_library=True)[:count]:
                colour = _activity_colour(line.activity)
                hot = HotLine(
                    line.frame.where,
                    line.frame.source,
                    _doing(line.activity, line.library),
                    colour,
                    line.share.value,
                    main,
                )
                by_node.setdefault(name, []).append(hot)
    return by_node


def flame_graphs(run: View) -> dict[str, list[Box]]:
    graphs = {}
    for name in _script_nodes(run):
        seconds: dict[tuple[_Level, ...], float] = defaultdict(float)
        for sample, stack in run.profile.samples(name, run.whole, None):
            thread = _Level("main thread" if stack.is_main else "other threads", "", "track")
            frames = [
                _Level(f"{frame.where} {frame.source}", f" in {frame.function}", "band") for frame in stack.frames
            ]
            activity = _Level(DOING[stack.activity], "", _activity_colour(stack.activity))
            library = [_Level(function, "", "out") for function in stack.library]
            seconds[thread, *frames, *library, activity] += sample.seconds
        total = sum(seconds.values())
        if total > 0:
            graphs[name] = list(_boxes(seconds, total, depth=0, left=0))
    return graphs


def _boxes(seconds: dict[tuple[_Level, ...], float], total: float, depth: int, left: float) -> Iterator[Box]:
    """Yield the boxes at ``depth`` and below, for stacks that agree above it, in the order in which they first ran."""
    by_level: dict[_Level, dict[tuple[_Level, ...], float]] = defaultdict(dict)
    for stack, time in seconds.items():
        if len(stack) > depth:
            by_level[stack[depth]][stack] = time
    for level, stacks in by_level.items():
        time = sum(stacks.values())
        width = time / total
        if width >= MIN_BOX_WIDTH:
            yield Box(depth, left, width, level.label, f"{level.label}{level.detail}: {time:.1f} s", level.colour)
            yield from _boxes(stacks, total, depth + 1, left)
        left += width


def routes(run: View) -> list[Route]:
    """Return which task sends what to which, the most bytes first."""
    rates: dict[tuple[str, str], float] = defaultdict(float)
    tensors: dict[tuple[str, str], list[str]] = defaultdict(list)
    for flow in run.profile.flows(run.training if run.training.seconds else run.whole):
        origin = flow.origin
        target = "the other workers" if flow.target == ALL_WORKERS else flow.target
        rates[flow.source, target] += flow.per_second * (origin.output_bytes or 0)
        size = "size unknown" if origin.output_bytes is None else format_bytes(origin.output_bytes)
        facts = f"{size}, {flow.per_second:,.1f} a second"
        if origin.where:
            facts += f", {origin.where}"
        tensors[flow.source, target].append(f"{origin.variable or flow.tensor} ({facts})")

    highest_rate = max(rates.values(), default=0) or 1
    shown = []
    for (source, target), rate in _largest(rates, ROUTES_SHOWN):
        names = tensors[source, target]
        if len(names) > TENSORS_SHOWN:
            names = [*names[:TENSORS_SHOWN], f"and {len(names) - TENSORS_SHOWN:,} more"]
        shown.append(Route(source, target, f"{format_bytes(rate)}/s" if rate else "-", rate / highest_rate, names))
    return shown


def hot_spots_text(result: Result, timeline: Timeline) -> str:
    """Return a script's three busiest lines and ops for the terminal, or "" if there are none."""
    run = View(result, timeline)
    return _hot_lines_text(run) + _hot_ops_text(run)


def _hot_lines_text(run: View) -> str:
    by_node = {name: lines for name, lines in hot_lines(run).items() if name not in run.nodes("ps")}
    mean_shares: dict[tuple[str, str, str], float] = defaultdict(float)
    for lines in by_node.values():
        for line in lines:
            if line.on_main:
                mean_shares[line.where, line.doing, line.source[:60]] += line.share / len(by_node)
    ranked = sorted(((share, cells) for cells, share in mean_shares.items()), reverse=True)
    rows = [[f"  {share:4.0%}", *cells] for share, cells in ranked[:3] if share >= 0.05]
    if not rows:
        return ""
    return f"Most time went to:\n{table(rows[0], rows[1:], left=4)}\n"


def _hot_ops_text(run: View) -> str:
    seconds: dict[str, float] = defaultdict(float)
    for node in run.result.nodes:
        for trace in run.profile.traces(node.name, run.training):
            for op in trace.ops:
                seconds[op.op] += op.seconds
    total = sum(seconds.values())
    if not total > 0:
        return ""
    shares = ", ".join(f"{op} {time / total:.0%}" for op, time in _largest(seconds, 3))
    return f"Top ops by time: {shares}.\n"
