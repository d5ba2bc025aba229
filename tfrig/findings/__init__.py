"""Findings: why a run was slow, stuck or did not learn. Everything here is a pure function of a saved run.

Each rule takes a `View` of the run and yields candidates, with the time that each cost. `find` drops the cheap ones
and those that are only symptoms of another. docs/reference/findings.md describes the codes.
"""

import math

from tfrig.checks import CHECKS, ONLY_UNDER_CHECK
from tfrig.common.result import Finding, Result
from tfrig.common.timeline import Timeline
from tfrig.findings import exchange_rules, memory_rules, progress_rules, script_rules, thresholds, worker_rules
from tfrig.findings.view import Candidate, View

RULES = {
    "hang": progress_rules.hang,
    "not-learning": progress_rules.not_learning,
    "input-exhausted": progress_rules.input_exhausted,
    "input-bound": script_rules.input_bound,
    "python-bound": script_rules.python_bound,
    "retracing": script_rules.retracing,
    "workers-take-turns": worker_rules.workers_take_turns,
    "large-transfer": exchange_rules.large_transfer,
    "not-distributed": worker_rules.not_distributed,
    "idle-worker": worker_rules.idle_worker,
    "straggler": worker_rules.straggler,
    "shared-cores": worker_rules.shared_cores,
    "ps-bottleneck": exchange_rules.ps_bottleneck,
    "ps-imbalance": exchange_rules.ps_imbalance,
    "exchange-bound": exchange_rules.exchange_bound,
    "serial-phase": progress_rules.serial_phase,
    "slow-start": progress_rules.slow_start,
    "memory-growth": memory_rules.memory_growth,
    "gpu-held-idle": memory_rules.gpu_held_idle,
}
CODES = (*CHECKS, *RULES)
#: The rules that do not rest on timings. A run whose timings say nothing has only these.
_UNTIMED = {
    "hang": progress_rules.hang,
    "not-learning": progress_rules.not_learning,
    "input-exhausted": progress_rules.input_exhausted,
    "not-distributed": worker_rules.unconnected_copies,
}
#: The codes that each command looks for.
CODES_OF_COMMAND = {
    "train": {*RULES},
    "run": {*CODES} - {*ONLY_UNDER_CHECK},
    "check": {*CHECKS, *_UNTIMED},
}
#: Causes that keep workers from computing. A rule that reads only counters sees just the idle workers.
_STALLS = {"input-bound", "python-bound", "retracing", "workers-take-turns", "large-transfer"}
#: Each symptom's possible causes. The symptom is left out when one of them was found.
EXPLAINED_BY = {
    "exchange-bound": {"not-distributed", "ps-bottleneck", "serial-phase", "straggler", *_STALLS},
    "serial-phase": {"not-distributed", "straggler", "ps-bottleneck", *_STALLS},
    "straggler": {"not-distributed", *_STALLS},
    "not-distributed": {"workers-take-turns"},
    "idle-worker": {"hang", "python-bound", "workers-take-turns"},
    "ps-bottleneck": {"large-transfer"},
    "ps-imbalance": _STALLS,
    "workers-take-turns": {"large-transfer"},
    "python-bound": {"input-bound", "retracing"},
    "memory-growth": {"retracing"},
    "slow-start": {"hang"},
    "gpu-held-idle": {"hang", *_STALLS},
}


def find(result: Result, timeline: Timeline) -> list[Finding]:
    """Return the run's findings, the most costly first."""
    run = View(result, timeline)
    rules = _UNTIMED if run.why_untimed else RULES
    candidates = [candidate for rule in rules.values() for candidate in rule(run) if _is_costly(candidate)]
    candidates = [candidate for candidate in candidates if not _is_part_of_slow_start(candidate, candidates)]

    codes = {candidate.finding.code for candidate in candidates}
    symptoms = {code for code, causes in EXPLAINED_BY.items() if causes & codes}
    if any(_is_costly(candidate) for candidate in exchange_rules.full_link(run)):
        # The counters show a full link directly, so it is a cause. Workers that wait for it work in bursts.
        symptoms.discard("exchange-bound")
        symptoms.add("serial-phase")

    candidates.sort(key=lambda candidate: candidate.cost_seconds, reverse=True)
    return [candidate.finding for candidate in candidates if candidate.finding.code not in symptoms]


def _is_costly(candidate: Candidate) -> bool:
    if math.isinf(candidate.cost_seconds):
        return True
    seconds = candidate.span.seconds
    min_cost = max(thresholds.MIN_COST_SECONDS, thresholds.MIN_COST_SHARE * seconds)
    return seconds >= thresholds.MIN_SECONDS and candidate.cost_seconds >= min_cost


def _is_part_of_slow_start(candidate: Candidate, candidates: list[Candidate]) -> bool:
    """Return whether it was seen almost only during a slow start, which also idles workers and grows memory."""
    always_counts = candidate.finding.code in ("slow-start", "hang", "not-learning", "input-exhausted")
    if always_counts or math.isinf(candidate.cost_seconds):
        return False
    slow_starts = [other.span for other in candidates if other.finding.code == "slow-start"]
    return any(candidate.span.within(start).seconds >= 0.9 * candidate.span.seconds for start in slow_starts)
