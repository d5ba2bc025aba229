"""Results as text."""

from collections.abc import Sequence

from tfrig.common.cpuset import format_cpus
from tfrig.common.record import Result

UNKNOWN = "-"


def format_bytes(size: float | None) -> str:
    if size is None:
        return UNKNOWN
    for unit in ("B", "KiB", "MiB"):
        if size < 1000:
            return f"{size:.0f} {unit}"
        size /= 1024
    return f"{size:.1f} GiB"


def format_number(value: float | None, spec: str = ",.0f") -> str:
    return UNKNOWN if value is None else format(value, spec)


def table(header: Sequence[str], rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """Columns that never wrap or cut a cell, so that a log can be searched. The first ``left`` align left."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]

    def line(cells: Sequence[str]) -> str:
        padded = (c.ljust(w) if i < left else c.rjust(w) for i, (c, w) in enumerate(zip(cells, widths, strict=True)))
        return "  ".join(padded).rstrip()

    return "\n".join(map(line, [header, *rows]))


NODE_HEADER = ("node", "CPUs", "CPU s", "examples", "share", "holds", "in", "out")


def work_by_worker(result: Result) -> dict[str, float | None]:
    """Examples or, where those are not known, CPU seconds."""
    workers = [node for node in result.nodes if node.role == "worker"]
    return {node.name: node.examples if result.examples else node.cpu_seconds for node in workers}


def node_rows(result: Result) -> list[list[str]]:
    work = work_by_worker(result)
    total = sum(amount or 0 for amount in work.values())
    return [
        [
            node.name,
            format_cpus(node.cpus) if node.cpus else UNKNOWN,
            format_number(node.cpu_seconds, ".1f"),
            format_number(node.examples),
            format_number(None if (own := work.get(node.name)) is None or not total else own / total, ".0%"),
            *map(format_bytes, (node.variable_bytes, node.rx_bytes, node.tx_bytes)),
        ]
        for node in result.nodes
    ]


def node_table(result: Result) -> str:
    return table(NODE_HEADER, node_rows(result), left=2)


def headline(result: Result) -> str:
    parts = []
    if result.test_accuracy is not None:
        parts.append(f"{result.test_accuracy:.2%} test accuracy on {result.dataset}")
    elif "loss" in result.test_metrics:
        parts.append(f"test loss {result.test_metrics['loss']:.4g} on {result.dataset}")
    if result.examples_per_second:
        parts.append(
            f"{result.examples:,} examples in {result.train_seconds:.1f} s ({result.examples_per_second:,.0f}/s)"
        )
    if result.script_exit_code is not None:
        parts.append(f"the script's exit status was {result.script_exit_code}")
    return result.status.capitalize() + (": " + ", ".join(parts) if parts else "") + "."
