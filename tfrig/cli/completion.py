"""The values that shell completion offers. Where none fits, the shell completes file names.

Each function imports what it needs when it is called, to keep --help fast.
"""

import re
from collections.abc import Callable
from pathlib import Path


def choices_in(metavar: str) -> Callable[[], list[str]] | None:
    """Return a completion for a metavar such as async|sync or N|auto, or None if it lists no choices."""
    if "|" not in metavar:
        return None
    return lambda: [word for word in metavar.split("|") if not word.isupper()]


def fault_kinds() -> list[str]:
    return ["kill", "pause", "disconnect", "slow", "clear"]


def finding_codes() -> list[str]:
    from tfrig.findings import CODES

    return ["any", *CODES]


def lab_names() -> list[str]:
    from tfrig.labs import NAMES

    return list(NAMES)


def model_names() -> list[str]:
    from tfrig.common.job import BUILT_IN_MODELS

    return list(BUILT_IN_MODELS)


def run_ids() -> list[str]:
    """Return `latest` and the ids of the saved runs."""
    from tfrig.runs.folders import saved_ids

    # Typer's script for zsh evaluates what is returned, so a folder with an unusual name is left out.
    return ["latest", *(run_id for run_id in saved_ids(Path("runs")) if re.fullmatch(r"[\w.-]+", run_id))]
