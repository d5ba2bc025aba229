"""Requests to the service in a trainer's pod, through `kubectl exec`, and the transfer of the run's folder."""

import logging
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, TypeVar
from urllib.parse import quote

from pydantic import BaseModel

from tfrig.common.errors import TfrigError
from tfrig.common.filesync import BLOCK_BYTES, Body, Writer, unpack
from tfrig.common.job import Message
from tfrig.common.protocol import ChangesRequest
from tfrig.common.run_folder import RunFolder
from tfrig.common.service_api import CONTACT_SECONDS, RELAY_MODULE
from tfrig.common.text import format_bytes, listed
from tfrig.host.console import PROGRESS_SECONDS
from tfrig.runtimes.kubernetes.kubectl import ROLE_ADVICE, Kubectl, KubectlFailed, error_summary
from tfrig.runtimes.kubernetes.manifests import POD_RUNS, selector
from tfrig.runtimes.kubernetes.pod_status import as_pods
from tfrig.runtimes.tunnel import CONNECTION_ERRORS, Endpoint, Tunnel

log = logging.getLogger(__name__)

Answer = TypeVar("Answer")
#: A connection that carries no bytes for this long is opened again. That for files gets longer, since the service
#: sends nothing while it packs a large archive.
POLL_STALL_SECONDS = 20.0
FILES_STALL_SECONDS = 60.0
#: How many times a long transfer that breaks is tried.
TRANSFER_TRIES = 5


class NoRoom(TfrigError):
    """What was fetched could not be written on this machine."""


class PodGone(TfrigError):
    """The trainer's pod has ended, and its files with it."""


class TrainerLocation(BaseModel):
    """The cluster that a run's trainer pod is in, and the local folder that its files go to."""

    kubectl: Kubectl
    project: str
    folder: Path
    python: list[str]  # the command that starts tfrig's own Python in the pod


def pod_endpoint(kubectl: Kubectl, project: str, python: Sequence[str]) -> Endpoint:
    """Return the way to the service in a project's trainer pod, given the command of tfrig's Python there."""
    relay = [*python, "-m", RELAY_MODULE]
    return Endpoint(
        command=kubectl.command("exec", "--stdin", "--container=trainer", f"{project}-trainer", "--", *relay)
    )


class PodConnection:
    """The connection to a trainer's pod. It has two tunnels, so that a long transfer holds up no poll."""

    def __init__(self, location: TrainerLocation, report: Callable[[Message], None]) -> None:
        endpoint = pod_endpoint(location.kubectl, location.project, location.python)
        self.polls = Tunnel(endpoint, POLL_STALL_SECONDS)
        self.files = Tunnel(endpoint, FILES_STALL_SECONDS)
        self.report = report
        self.folder_in_pod = f"{POD_RUNS}/{location.folder.name}"
        self._location = location
        self._pod = f"{location.project}-trainer"
        self._last_arrived = False
        self._is_cut = False

    def close(self) -> None:
        self.polls.close()
        self.files.close()

    def cut(self) -> None:
        """Fail the requests that other threads are making, and try none of them again."""
        self._is_cut = True
        self.polls.cut()
        self.files.cut()

    def send_folder(self, is_stopping: Callable[[], bool]) -> None:
        """Upload the run's folder. Raises TfrigError if ``is_stopping`` becomes true meanwhile."""

        def send() -> None:
            archive.seek(0)
            self.files.put(f"/files{quote(self.folder_in_pod)}", self._blocks(archive, size, is_stopping), size)

        with tempfile.TemporaryFile(dir=self._location.folder) as archive:
            _pack_folder(RunFolder(self._location.folder), Writer(archive))
            size = archive.tell()
            self.with_retries(self.files, send)

    def fetch(self, path: str, *, is_final: bool) -> None:
        """Write the archive that /changes or /all-files gives into the run's folder."""

        def fetch_once() -> None:
            request = ChangesRequest(last_arrived=self._last_arrived, is_final=is_final)
            self._last_arrived = False
            response = self.files.post_for_stream(path, request)
            self._unpack(Body(response, response.length or 0))
            self._last_arrived = True

        self.with_retries(self.files, fetch_once)

    def with_retries(self, tunnel: Tunnel, request: Callable[[], Answer]) -> Answer:
        """Return the answer to ``request``, repeating it through lost connections while the service waits for us.

        Raises PodGone if the pod has ended, and TfrigError if it cannot be reached in time.
        """
        failed_at: float | None = None
        tries = 1
        while True:
            began = time.monotonic()
            try:
                answer = request()
                if failed_at and tunnel is self.polls:
                    self._say("The connection to the trainer's pod is back.")
                return answer
            except CONNECTION_ERRORS as error:
                tunnel.close()
                has_stalled = isinstance(error, TimeoutError)
                reason = "it stood still" if has_stalled else "it was closed"
                if errors := tunnel.relay_errors():
                    reason = error_summary(errors)
                log.debug("The connection to %s ended: %s", self._pod, errors or reason)
            self._require_uncut()
            broke_at = time.monotonic() - ((tunnel.timeout or 0) if has_stalled else 0)
            if broke_at - began > FILES_STALL_SECONDS and tries < TRANSFER_TRIES:
                failed_at = None  # bytes moved for all that time, so this is a new loss
                tries += 1
            self._check_pod()
            if "forbidden" in reason.lower():
                raise TfrigError(f"The trainer's pod cannot be reached: {reason}. {ROLE_ADVICE}")
            if not failed_at and tunnel is self.polls:
                self._say(f"The connection to the trainer's pod is lost ({reason}). Trying again.")
            failed_at = failed_at or broke_at
            if time.monotonic() - failed_at > CONTACT_SECONDS:
                raise TfrigError(
                    f"The trainer's pod could not be reached for {CONTACT_SECONDS:.0f} s ({reason}), so it stops its "
                    "run by itself. Check `kubectl get pods`."
                )
            time.sleep(1)
            self._require_uncut()

    def _require_uncut(self) -> None:
        if self._is_cut:
            raise TfrigError("The run was stopped at once.")

    def _blocks(self, archive: IO[bytes], size: int, is_stopping: Callable[[], bool]) -> Iterator[bytes]:
        said_at = time.monotonic()
        while block := archive.read(BLOCK_BYTES):
            if is_stopping():
                raise TfrigError("The run was stopped before it began.")
            if time.monotonic() - said_at > PROGRESS_SECONDS:
                said_at = time.monotonic()
                self._say(f"  {self._pod} has {archive.tell() / size:.0%} of {format_bytes(size)}.")
            yield block

    def _unpack(self, body: Body) -> None:
        size = body.left
        done = threading.Event()

        def report_progress() -> None:
            while not done.wait(PROGRESS_SECONDS):
                text = f"  Fetched {1 - body.left / size:.0%} of {format_bytes(size)} from {self._pod}."
                self.report(Message(kind="progress", text=text))

        threading.Thread(target=report_progress, daemon=True).start()
        try:
            unpacked = unpack(body, self._location.folder)
        except (ConnectionError, TimeoutError):
            raise
        except OSError as error:
            self.files.close()  # the rest of the answer is unread
            raise NoRoom(f"The run's files could not be saved here: {error.strerror}. Free some space.") from None
        finally:
            done.set()
        if unread := [f"{name} ({reason})" for name, reason in unpacked.unread.items()]:
            self._say(f"Some of the run's files could not be fetched: {self._pod} could not read {listed(unread)}.")

    def _check_pod(self) -> None:
        """Raise PodGone if the pod has ended."""
        location = self._location
        try:
            pods = as_pods(location.kubectl.get("pods", selector(location.project, location.folder.name)))
        except KubectlFailed:
            log.debug("The API server is out of reach", exc_info=True)
            return
        if pods and pods[0].has_ended and not pods[0].is_deleted:
            raise PodGone(
                str(pods[0].problem() or f"The pod {self._pod} lost contact with this machine, and ended its run.")
            )
        if not pods or pods[0].has_ended:
            raise PodGone(f"The pod {self._pod} was deleted or evicted during the run.")

    def _say(self, text: str) -> None:
        self.report(Message(kind="say", text=text))


def _pack_folder(folder: RunFolder, writer: Writer) -> None:
    for parent, folders, files in os.walk(folder.path):
        for path in sorted({Path(parent, name) for name in folders + files} - {folder.debug_log}):
            try:
                writer.add(str(path.relative_to(folder.path)), path)
            except FileNotFoundError:
                log.debug("%s, a partial file of this command's, went away before it was packed", path, exc_info=True)
    writer.close()
