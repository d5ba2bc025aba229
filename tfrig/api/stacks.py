"""Asking a run that is going on, whichever command started it, where its nodes are."""

import secrets
import time
from contextlib import suppress

from tfrig.common.errors import TfrigError
from tfrig.common.job import StacksAnswer
from tfrig.common.stacks import Snapshot
from tfrig.host.project import Project

#: A run answers once its nodes have started.
ANSWER_SECONDS = 60


def read_stacks(project: Project) -> Snapshot:
    deadline, request = time.monotonic() + ANSWER_SECONDS, secrets.token_hex(8)
    asked = False
    while folder := project.active_run():
        with suppress(OSError, ValueError):  # the run is just starting or ending
            if not asked:
                with folder.stacks_request.open("a") as file:
                    asked = bool(file.write(f"{request}\n"))
            if request in (answer := StacksAnswer.model_validate_json(folder.stacks.read_bytes())).requests.split():
                return answer.snapshot
        if time.monotonic() > deadline:
            raise TfrigError(
                f"Run {folder.path.name} did not answer within {ANSWER_SECONDS} s. "
                "It may still be starting, so ask again."
            )
        time.sleep(0.1)
    raise TfrigError(
        f"No run is going on in the cluster {project.name}. Ask while `tfrig run` goes on; "
        "the report of a run that has ended has its hot lines."
    )
