"""HTTP to a trainer service, through its Unix socket or a command that leads there. No port is opened."""

import http.client
import logging
import socket
import subprocess
import tempfile
from collections.abc import Iterable
from contextlib import closing
from http import HTTPStatus

from pydantic import BaseModel

from tfrig.common.errors import TfrigError
from tfrig.common.service_api import ServiceStatus

log = logging.getLogger(__name__)

#: For a request that the service answers at once.
ORDER_SECONDS = 20.0
#: What a request raises when its connection is lost.
CONNECTION_ERRORS = (OSError, http.client.HTTPException)


class Endpoint(BaseModel):
    """The way to a service: the path of its socket, or a command whose standard streams are joined to that."""

    socket_path: str | None = None
    command: list[str] = []


class Tunnel(http.client.HTTPConnection):
    """A connection that is made at its first request, and again at the next after ``close``."""

    def __init__(self, endpoint: Endpoint, timeout_seconds: float | None) -> None:
        super().__init__("trainer", timeout=timeout_seconds)
        self.endpoint = endpoint
        self._relay: subprocess.Popen[bytes] | None = None
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115

    def connect(self) -> None:
        if self.endpoint.socket_path:
            self.sock = socket.socket(socket.AF_UNIX)
            self.sock.connect(self.endpoint.socket_path)
        else:
            self._errors.seek(0)
            self._errors.truncate()
            self.sock, theirs = socket.socketpair()
            end = theirs.fileno()
            with theirs:  # a session of its own keeps the terminal's Ctrl-C from the command
                self._relay = subprocess.Popen(
                    self.endpoint.command, stdin=end, stdout=end, stderr=self._errors, start_new_session=True
                )
        self.sock.settimeout(self.timeout)

    def close(self) -> None:
        super().close()
        self.cut()

    def cut(self) -> None:
        """End the relay command, which fails any request that another thread is waiting for."""
        if relay := self._relay:
            relay.kill()
            relay.wait()

    def get(self, path: str) -> bytes:
        self.request("GET", path)
        return self._response().read()

    def post(self, path: str, body: BaseModel | None = None) -> bytes:
        return self.post_for_stream(path, body).read()

    def post_for_stream(self, path: str, body: BaseModel | None = None) -> http.client.HTTPResponse:
        self.request("POST", path, body.model_dump_json().encode() if body else b"")
        return self._response()

    def put(self, path: str, blocks: Iterable[bytes], length: int) -> None:
        self.request("PUT", path, blocks, {"Content-Length": str(length)})
        self._response().read()

    def relay_errors(self) -> str:
        """Return what the relay command has printed on standard error, which says why its connection broke."""
        self._errors.seek(0)
        return self._errors.read().decode(errors="replace").strip()

    def _response(self) -> http.client.HTTPResponse:
        response = self.getresponse()
        if response.status != HTTPStatus.OK:
            raise TfrigError(f"The trainer rejected the request: {response.read().decode()}.")
        return response


def send_order(endpoint: Endpoint, path: str) -> None:
    """Send a request once, on a connection of its own. A service that has lost its host stops the run by itself."""
    try:
        with closing(Tunnel(endpoint, ORDER_SECONDS)) as tunnel:
            tunnel.post(path)
    except (TfrigError, *CONNECTION_ERRORS):
        log.debug("The trainer service did not get %s", path, exc_info=True)


def read_status(endpoint: Endpoint) -> ServiceStatus | None:
    """Return the service's status, or None if it does not answer."""
    try:
        with closing(Tunnel(endpoint, ORDER_SECONDS)) as tunnel:
            return ServiceStatus.model_validate_json(tunnel.get("/status"))
    except (TfrigError, *CONNECTION_ERRORS):
        log.debug("The trainer service did not give its status", exc_info=True)
        return None
