"""Answering `tfrig stacks`, which is another command than the one that started the run."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from tfrig.common.folder import RunFolder, write_json
from tfrig.common.job import StacksAnswer
from tfrig.common.stacks import Snapshot

POLL_SECONDS = 0.25


def answer_requests(folder: RunFolder, look: Callable[[], Snapshot]) -> None:
    """For the rest of this process."""

    def serve() -> None:
        answered = ""
        while True:
            time.sleep(POLL_SECONDS)
            with suppress(OSError):
                if (request := folder.stacks_request.read_text()) != answered:
                    write_json(folder.stacks, StacksAnswer(requests=request, snapshot=look()))
                    answered = request

    threading.Thread(target=serve, daemon=True).start()
