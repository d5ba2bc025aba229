"""report.html: one file that opens offline and says where the work of a run went."""

from collections.abc import Sequence

from tfrig.common.record import Result
from tfrig.common.timeline import Timeline

__all__ = ["render_report"]


def render_report(runs: Sequence[tuple[Result, Timeline]], titles: Sequence[str] | None = None) -> str:
    """The page for one run, or for several side by side. A run's title is its id unless one is given."""
    from tfrig.report.page import render  # matplotlib is slow to import, and most commands draw nothing

    return render(runs, titles or [result.id for result, _ in runs])
