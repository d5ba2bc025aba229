"""Why a run was slow: pure functions of its saved result and timeline."""

from tfrig.common.record import Finding, Result
from tfrig.common.timeline import Timeline
from tfrig.findings import exchange, spread, time_course
from tfrig.findings import thresholds as limits
from tfrig.findings.view import Span, Suspect, View

RULES = {
    "not-distributed": spread.not_distributed,
    "idle-worker": spread.idle_worker,
    "straggler": spread.straggler,
    "shared-cores": spread.shared_cores,
    "ps-bottleneck": exchange.ps_bottleneck,
    "ps-imbalance": exchange.ps_imbalance,
    "exchange-bound": exchange.exchange_bound,
    "serial-phase": time_course.serial_phase,
    "slow-start": time_course.slow_start,
    "memory-growth": time_course.memory_growth,
    "gpu-held-idle": time_course.gpu_held_idle,
}
#: A symptom is left out when one of its causes was found.
EXPLAINED_BY = {
    "exchange-bound": {"ps-bottleneck", "serial-phase"},
    "serial-phase": {"straggler", "ps-bottleneck"},
    "straggler": {"not-distributed"},
}


def find(result: Result, timeline: Timeline) -> list[Finding]:
    """The findings, most costly first."""
    run = View(result, timeline)
    found = [suspect for rule in RULES.values() for suspect in rule(run) if _matters(suspect)]
    starts = [suspect.span for suspect in found if suspect.finding.code == "slow-start"]
    found = [s for s in found if s.finding.code == "slow-start" or not any(_mostly_in(s.span, span) for span in starts)]
    codes = {suspect.finding.code for suspect in found}
    found = [suspect for suspect in found if not EXPLAINED_BY.get(suspect.finding.code, set()) & codes]
    return [suspect.finding for suspect in sorted(found, key=lambda suspect: -suspect.cost_seconds)]


def _matters(suspect: Suspect) -> bool:
    seconds = suspect.span.seconds
    least_cost = max(limits.MIN_COST_SECONDS, limits.MIN_COST_SHARE * seconds)
    return seconds >= limits.MIN_SECONDS and suspect.cost_seconds >= least_cost


def _mostly_in(span: Span, start_up: Span) -> bool:
    """Whatever else a slow start shows, such as idle workers or growing memory, is only its symptom."""
    return Span(max(span.start, start_up.start), min(span.end, start_up.end)).seconds >= 0.9 * span.seconds
