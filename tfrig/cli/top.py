"""``tfrig top``: a live table of a run's nodes, read from the run's folder and so the same on every runtime."""

import re
import sys
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import rich.live
from rich.console import Console
from rich.text import Text

from tfrig.cli.follow import describe
from tfrig.common.cpuset import format_cpus
from tfrig.common.job import Live
from tfrig.common.result import NodeResult
from tfrig.common.text import UNKNOWN, format_bytes, format_number
from tfrig.common.timeline import Sample, cpu_use
from tfrig.runs.folders import current_run

REFRESH_SECONDS = 0.25
#: Samples come several times a second, but a busy host can hold them up for a second or two.
SILENT_SECONDS = 3.0
HEADER = ("node", "CPUs", "CPU history", "use", "memory", "in/s", "out/s", "examples")
SPARK_COLUMN = 2
MAX_SPARK_WIDTH = 120
BLOCKS = "▁▂▃▄▅▆▇█"
ASCII_BLOCKS = "_.:-=+*#"
ROLE_STYLES = {"ps": "cyan", "worker": "green", "trainer": "magenta", "evaluator": "magenta"}


def show_top(project: str) -> None:
    """Redraw the table until Ctrl-C. If standard output is not a terminal that can redraw, print it once."""
    console = Console()
    top = Top(project, BLOCKS if console.encoding.startswith("utf") else ASCII_BLOCKS)
    if not sys.stdout.isatty() or console.is_dumb_terminal:
        print(top.frame(console.width).plain.encode(console.encoding, "replace").decode(console.encoding))
        return
    with suppress(KeyboardInterrupt), rich.live.Live(console=console, screen=True, auto_refresh=False) as screen:
        while True:
            screen.update(top.frame(console.width, console.height), refresh=True)
            time.sleep(REFRESH_SECONDS)


class Top:
    """A view of a project's current run. It keeps each node's history, since the live file has only the last second."""

    def __init__(self, project: str, blocks: str = BLOCKS) -> None:
        self._project = project
        self._blocks = blocks
        self._run_id: str | None = None
        self._live: Live | None = None
        self._written_at = 0.0
        self._history: dict[str, deque[float | None]] = {}

    def frame(self, width: int, height: int | None = None) -> Text:
        """Return the screen as it should be now. Without a height, return a snapshot with every node."""
        self._read()
        if self._run_id is None:
            then = "Waiting for one. Press Ctrl-C to quit." if height else "Start one with `tfrig train`."
            return Text(f"No run is in progress in the cluster {self._project}. {then}")
        if self._live is None:
            return Text(f"Run {self._run_id} is starting.")
        lines = [*self._summary(self._live), Text(), *self._table(self._live, width)]
        if height and len(lines) > height:
            lines[height - 1 :] = [Text(f"{len(lines) - height + 1} more nodes need a taller window.", "dim")]
        for line in lines:
            line.truncate(width, overflow="crop")
        return Text("\n").join(lines)

    def _read(self) -> None:
        run = current_run(self._project)
        run_id = run.id if run else None
        if run_id != self._run_id:
            self._run_id = run_id
            self._live = None
            self._history = {}
        if run and run.live:
            self._written_at = run.written_at
            if self._live is None or run.live.seconds != self._live.seconds:
                self._live = run.live
                self._remember(run.live)

    def _remember(self, live: Live) -> None:
        for name, samples in live.recent.items():
            if name not in self._history:
                self._history[name] = deque([_load(samples[:-1])], maxlen=MAX_SPARK_WIDTH)
            self._history[name].append(None if _silence(live, samples) else _load(samples))

    def _summary(self, live: Live) -> list[Text]:
        minutes, seconds = divmod(int(live.seconds), 60)
        first = Text.assemble((f"Run {live.result.id}", "bold"), f"  {live.result.runtime}  {minutes}:{seconds:02d}")
        if (age := time.time() - self._written_at) > SILENT_SECONDS:
            first.append(f"  no update for {age:.0f} s", "bold red")
        done = f"{live.done_examples / live.total_examples:.0%}  " if live.total_examples else ""
        return [first, Text(done + describe(live))]

    def _table(self, live: Live, width: int) -> list[Text]:
        nodes = live.result.nodes
        rows = [list(HEADER), *(self._cells(live, node) for node in nodes)]
        widths, gap = _fit_columns(rows, width)
        lines = [_format_row(rows[0], widths, gap)]
        lines[0].stylize("bold")
        start = sum(widths[:SPARK_COLUMN]) + gap * SPARK_COLUMN
        room = widths[SPARK_COLUMN]
        for node, cells in zip(nodes, rows[1:], strict=True):
            silence = _silence(live, live.recent.get(node.name, []))
            if silence:
                cells[SPARK_COLUMN] = f"silent {silence:.0f} s"[:room]
            elif live.recent.get(node.name):
                cells[SPARK_COLUMN] = self._sparkline(list(self._history[node.name])[-room:]).rjust(room)
            else:
                cells[SPARK_COLUMN] = "no samples"
            lines.append(_format_row(cells, widths, gap))
            lines[-1].stylize("bold red" if silence else ROLE_STYLES[node.role], start, start + room)
        return lines

    def _cells(self, live: Live, node: NodeResult) -> list[str]:
        """Return a node's row, with its sparkline left empty. A silent node's last samples are not shown."""
        samples = live.recent.get(node.name, [])
        if _silence(live, samples):
            samples = []
        last = samples[-1] if samples else Sample(0)
        use = format_number(cpu_use(samples), ".2f")
        if use != UNKNOWN and last.allowed_cpus:
            use += f"/{round(last.allowed_cpus, 2):g}"
        cpus = format_cpus(node.cpus) if node.cpus else UNKNOWN
        return [
            re.sub(rf"^{re.escape(self._project)}[-_]", "", node.name),
            cpus if len(cpus) <= 9 else f"{len(node.cpus or [])} CPUs",
            "",
            use,
            format_bytes(last.memory_bytes),
            format_bytes(_rate(samples, "rx_bytes")),
            format_bytes(_rate(samples, "tx_bytes")),
            format_number(node.examples),
        ]

    def _sparkline(self, loads: Sequence[float | None]) -> str:
        return "".join(map(self._block, loads))

    def _block(self, load: float | None) -> str:
        if load is None:
            return " "
        share = min(max(load, 0), 1)
        return self._blocks[round(share * (len(self._blocks) - 1))]


def _fit_columns(rows: list[list[str]], screen_width: int) -> tuple[list[int], int]:
    """Return each column's width, and the gap between columns.

    The sparkline takes the room that is left. If that is too little, the gaps shrink, and then the names are cut.
    """
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    gap = 2 if sum(widths) + 2 * len(widths) + 8 <= screen_width else 1
    spare = screen_width - sum(widths) - gap * (len(widths) - 1)
    if spare >= 0:
        widths[SPARK_COLUMN] = min(widths[SPARK_COLUMN] + spare, MAX_SPARK_WIDTH)
    else:
        widths[0] = max(widths[0] + spare, len(HEADER[0]))
    return widths, gap


def _format_row(cells: list[str], widths: list[int], gap: int) -> Text:
    """Align the columns up to the sparkline left, and the figures right. A name that is too long loses its start."""
    name = cells[0]
    if len(name) > widths[0]:
        name = ".." + name[2 - widths[0] :]
    padded = []
    for column, cell in enumerate([name, *cells[1:]]):
        padded.append(cell.ljust(widths[column]) if column <= SPARK_COLUMN else cell.rjust(widths[column]))
    return Text((" " * gap).join(padded))


def _silence(live: Live, samples: Sequence[Sample]) -> float:
    """Return for how many seconds a node's samples have stopped, or 0 if they still come."""
    age = live.seconds - samples[-1].seconds if samples else 0
    return age if age > SILENT_SECONDS else 0


def _load(samples: Sequence[Sample]) -> float | None:
    """Return the share of its allowed CPUs that a node used between its last two samples."""
    use = cpu_use(samples[-2:])
    return None if use is None else use / (samples[-1].allowed_cpus or 1)


def _rate(samples: Sequence[Sample], counter: str) -> float | None:
    if len(samples) < 2 or samples[-1].seconds <= samples[0].seconds:
        return None
    first = getattr(samples[0], counter)
    last = getattr(samples[-1], counter)
    if first is None or last is None:
        return None
    return float((last - first) / (samples[-1].seconds - samples[0].seconds))
