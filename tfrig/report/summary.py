"""A run's result as text for the terminal."""

import json
import textwrap
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from tfrig.common.chief import node_label, node_phrase, task_phrase
from tfrig.common.cpuset import format_cpus
from tfrig.common.result import Result, format_speed, headline
from tfrig.common.stacks import Snapshot
from tfrig.common.text import UNKNOWN, format_bytes, format_number, format_size, table

NODE_HEADER = ("node", "on CPUs", "CPU seconds", "examples", "share", "weights", "received", "sent")


def work_by_worker(result: Result) -> dict[str, float | None]:
    """Return each worker's examples or, for a script, its CPU seconds."""
    workers = [node for node in result.nodes if node.role == "worker"]
    return {node.name: node.examples if has_examples_as_work(result) else node.cpu_seconds for node in workers}


def has_examples_as_work(result: Result) -> bool:
    """Return whether it is a training run. A script's synchronous workers have equal examples whatever their load."""
    return bool(result.examples) and "script" not in result.config


def node_rows(result: Result) -> list[list[str]]:
    """Return each node's cells under NODE_HEADER."""
    work = work_by_worker(result)
    total = sum(amount or 0 for amount in work.values())
    rows = []
    for node in result.nodes:
        amount = work.get(node.name)
        share = amount / total if amount is not None and total else None
        rows.append(
            [
                node_label(result, node.name),
                format_cpus(node.cpus) if node.cpus else UNKNOWN,
                format_number(node.cpu_seconds, ".1f"),
                format_number(node.examples),
                format_number(share, ".0%"),
                format_bytes(node.variable_bytes),
                format_bytes(node.rx_bytes),
                format_bytes(node.tx_bytes),
            ]
        )
    return rows


def node_table(result: Result) -> str:
    return table(NODE_HEADER, node_rows(result), left=2)


def findings_text(result: Result) -> str:
    wrapper = textwrap.TextWrapper(
        80, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False, break_long_words=False
    )
    lines = []
    for finding in result.findings:
        title = finding.code
        if finding.node:
            title += f" on {node_phrase(result, finding.node)}"
        if finding.where:
            title += f" at {finding.where}"
        lines += [title, wrapper.fill(finding.evidence), wrapper.fill(finding.advice)]
    return "\n".join(lines)


def stacks_text(snapshot: Snapshot) -> str:
    """Return the nodes' stacks, with equal nodes and threads shown once. The innermost line comes last."""
    lines = []
    for group in snapshot.groups():
        names = ", ".join(map(task_phrase, group))
        lines.append(f"{names}: {group[0].describe()}")
        for number, (thread, count) in enumerate(Counter(group[0].threads).items()):
            if number > 0:
                which = "another thread" if count == 1 else f"{count} other threads"
                lines.append(f"  {which}: {thread.describe()}")
            lines += [f"    {frame.where} in {frame.function}: {frame.source}" for frame in thread.frames]
    return "\n".join(lines)


def summary(result: Result) -> str:
    """Return a run's nodes and its headline."""
    return f"{node_table(result)}\n\n{headline(result)}"


def program_name(result: Result) -> str:
    config = result.config
    return Path(config.get("script") or config.get("module") or config.get("model") or result.id).name


def size_text(result: Result) -> str:
    """Return "2 workers and 1 ps", or "one process"."""
    config = result.config
    if config.get("on") == "single" or config.get("plain"):
        return "one process"
    if "workers" not in config:
        return UNKNOWN
    return format_size(config["workers"], 0 if config.get("on") == "workers" else config.get("ps", 0))


def title(result: Result) -> str:
    """Return what ran and on how many nodes, such as "train.py on 2 workers and 1 ps"."""
    size = size_text(result)
    if size == UNKNOWN:
        return program_name(result)
    return f"{program_name(result)} {'in' if size == 'one process' else 'on'} {size}"


def titles(results: Sequence[Result]) -> list[str]:
    """Return each run's title, with its id where that alone does not tell it from another."""
    plain = [title(result) for result in results]
    return [
        text if plain.count(text) == 1 else f"{text} ({result.id})" for text, result in zip(plain, results, strict=True)
    ]


def settings(result: Result) -> dict[str, str]:
    """Return the text of each setting and version that a run has."""
    values = {
        "runtime": result.runtime,
        "dataset": result.dataset,
        **result.config,
        **{f"{name} version": version for name, version in result.versions.items()},
    }
    return {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        for name, value in values.items()
        if value not in (None, [])
    }


def differences(results: Sequence[Result]) -> dict[str, list[str]]:
    """Return each run's value of the settings that are not the same in all."""
    runs = [settings(result) for result in results]
    names = dict.fromkeys(name for run in runs for name in run)
    values = {name: [run.get(name, UNKNOWN) for run in runs] for name in names}
    return {name: texts for name, texts in values.items() if len(set(texts)) > 1}


def comparison_table(results: Sequence[Result], with_differences: bool) -> tuple[list[str], list[list[str]]]:
    """Return a header and each run's cells: what differed, then the speeds. A column that no run has is left out."""
    columns = differences(results) if with_differences else {}
    by_examples = all(result.examples_per_second for result in results)
    speeds = [result.examples_per_second if by_examples else result.steps_per_second for result in results]
    timings = ("examples/s", "steps/s", "speed by examples", "speed by steps", "seconds", "work split, %")
    columns |= {
        "examples/s": [format_number(result.examples_per_second) for result in results],
        "steps/s": [
            format_speed(result.steps_per_second) if result.steps_per_second else UNKNOWN for result in results
        ],
        "speed by examples" if by_examples else "speed by steps": [
            f"{speed / speeds[0]:.2f}x" if speed and speeds[0] else UNKNOWN for speed in speeds
        ],
        "status": [result.status for result in results],
        "seconds": [format_number(result.train_seconds, ".1f") for result in results],
        "accuracy": [format_number(result.test_accuracy, ".2%") for result in results],
        "work split, %": [_shares_text(result) for result in results],
        "findings": [
            ", ".join(dict.fromkeys(finding.code for finding in result.findings)) or "none" for result in results
        ],
    }
    kept = {name: cells for name, cells in columns.items() if set(cells) != {UNKNOWN}}
    if all(result.config.get("check") for result in results):  # whose probes slow them down
        kept = {name: cells for name, cells in kept.items() if name not in timings}
    return list(kept), [list(row) for row in zip(*kept.values(), strict=True)]


def comparison(runs: Sequence[tuple[str, Result]], with_differences: bool = False) -> str:
    """Return a table with a row for each named run."""
    header, rows = comparison_table([result for _, result in runs], with_differences)
    named_rows = [[name, *cells] for (name, _), cells in zip(runs, rows, strict=True)]
    return table(["", *header], named_rows, left=len(header) + 1)


def _shares_text(result: Result) -> str:
    work = [amount or 0 for amount in work_by_worker(result).values()]
    total = sum(work)
    return "/".join(f"{100 * amount / total:.0f}" for amount in work) if total else UNKNOWN
