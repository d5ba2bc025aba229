"""Messages for the user. They go to standard error, so that ``--json`` owns standard output."""

import sys


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
