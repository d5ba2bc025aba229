"""The forecast of a run's speed on real network links, as a section of the report and as a warning."""

from collections.abc import Sequence
from typing import NamedTuple

from tfrig.common.chief import node_phrase
from tfrig.common.network_link import Link, format_rate
from tfrig.common.text import format_bytes
from tfrig.findings import EXPLAINED_BY
from tfrig.findings.forecast import RATES, NoForecast, Traffic, forecast, given_link, measure_traffic
from tfrig.findings.view import View
from tfrig.report.sections import Row

_PATTERNS = {
    "all-reduce": "Workers exchange their gradients by ring all-reduce, after they have computed them.",
    "sync": "All workers pull at once and push at once, and do not compute meanwhile.",
    "async": "Workers pull and push independently, and none computes during its own exchange.",
}
#: A link is mentioned in the terminal if it would leave less than this share of the speed.
WORTH_SAYING = 0.75


class Section(NamedTuple):
    """The report's table of forecasts. It has no rows if there is no forecast."""

    #: The bytes that a step moves, and why there is no forecast.
    moved: str
    header: Sequence[str] = ()
    rows: Sequence[Row] = ()
    assumptions: Sequence[str] = ()


def section(run: View) -> Section:
    moved = ""
    try:
        traffic = measure_traffic(run)
        moved = _bytes_per_step_text(run, traffic)
        speeds = forecast(run)
    except NoForecast as reason:
        return Section(f"{moved} There is no forecast for this run: {reason}.".lstrip())

    batch_size = None if run.launch_mode else run.result.config["worker_batch_size"]
    has_local_steps = speeds[0].local_steps is not None
    header = ["examples/s" if batch_size else "steps/s of all workers", "relative to this run"]
    if has_local_steps:
        header.append("local steps")
    header.append("workers to saturate the link")

    full_bar = max(1, *(speed.ratio for speed in speeds))
    rows = []
    for speed in speeds:
        cells = [_two_digits(speed.ratio * traffic.steps_per_second * (batch_size or 1)), f"{speed.ratio:.0%}"]
        if has_local_steps:
            cells.append(f"{speed.local_steps or 0:.0f}")
        cells.append(_two_digits(speed.workers_that_fill) if speed.workers_that_fill else "never saturates")
        rows.append(Row(format_rate(speed.bits_per_second), [("exchange", speed.ratio / full_bar)], cells))
    return Section(moved, header, rows, _assumptions(run, traffic))


def warning(run: View) -> str:
    """Return a warning if a real link would slow the run, or a faster link than its own would help. Otherwise ""."""
    try:
        link = given_link(run)
        text = _gain_from_faster_link(run, link) if link else _cost_of_real_links(run)
        if not text:
            return ""
        return f"{_bytes_per_step_text(run, measure_traffic(run))}\n{text}\n"
    except NoForecast:
        return ""


def _cost_of_real_links(run: View) -> str:
    slowed = [speed for speed in forecast(run) if speed.ratio < WORTH_SAYING]
    if not slowed:
        return ""
    speeds = ", ".join(f"{speed.ratio:.0%} on {format_rate(speed.bits_per_second)}" for speed in slowed)
    return f"Forecast speed on a real network, relative to this run: {speeds}. Measure it with --link 1gbit."


def _gain_from_faster_link(run: View, link: Link) -> str:
    """Name the slowest link that would help. The findings may not, as a link can halve the speed before it is full."""
    if {finding.code for finding in run.result.findings} & {"exchange-bound", *EXPLAINED_BY["exchange-bound"]}:
        return ""  # the link is named already, or something else is the limit
    # Two forecasts are compared, so that what more local steps would gain is not put down to the link.
    own, *others = forecast(run, (link.bits_per_second, *RATES))
    delay = ", with the same delay" if link.delay_seconds else ""
    for other in others:
        if own.ratio / other.ratio < WORTH_SAYING:
            return (
                f"Forecast: {other.ratio / own.ratio:.1f} times as fast on {format_rate(other.bits_per_second)} as on "
                f"this run's {format_rate(link.bits_per_second)}{delay}. To check that, run it without --link."
            )
    return ""


def _bytes_per_step_text(run: View, traffic: Traffic) -> str:
    sent, received = (format_bytes(size, fine=True) for size in traffic.workload.worker)
    text = f"In one step, a worker receives about {received} and sends {sent}"
    if traffic.hub:
        shared = format_bytes(sum(traffic.workload.hub), fine=True)
        text += f", of which {shared} goes through {node_phrase(run.result, traffic.hub)}"
    text += "."
    steps_per_call = _steps_per_call(run)
    if steps_per_call > 1:
        per_call = format_bytes(traffic.workload.worker.received * steps_per_call, fine=True)
        text += f" One call takes {steps_per_call:.3g} steps, and receives {per_call}."
    return text


def _steps_per_call(run: View) -> float:
    counts = [steps.last for steps in run.profile.steps.values()]
    calls = sum(count.calls for count in counts)
    return round(sum(count.steps or 0 for count in counts) / calls, 1) if calls else 1


def _assumptions(run: View, traffic: Traffic) -> list[str]:
    link = given_link(run)
    count = traffic.workload.workers
    workers = f"{count} workers" if count > 1 else f"{count} worker"
    delay = "The delay is this run's." if link and link.delay_seconds else "There is no delay: try one with --link."
    assumptions = [
        f"{workers}, as fast as here. Faster CPUs or GPUs would wait more, and saturate a link sooner.",
        f"Each node has that bandwidth in both directions, and the switch is not a bottleneck. {delay}",
        _PATTERNS[traffic.workload.pattern],
        "Workers saturate a link when, at full speed, they would need more than its bandwidth.",
    ]
    if not run.launch_mode:
        assumptions.append("A step is one batch. Its bytes are its share of an exchange and of the checkpoints.")
    if run.result.config.get("online"):
        assumptions.append("What the nodes download while they train counts as exchange.")
    if link:
        assumptions.append("This run's own --link is factored out. A run without it gives a more reliable forecast.")
    return assumptions


def _two_digits(number: float) -> str:
    """Format a number to two significant digits, which is all that a forecast has."""
    return f"{float(f'{number:.2g}'):,.10g}"
