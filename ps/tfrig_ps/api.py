"""The agent's HTTP face."""

import re
import socket
import socketserver
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from pydantic import BaseModel, ValidationError

from tfrig.common.errors import TfrigError
from tfrig.common.protocol import SERVER_START_SECONDS, AgentStatus, Question, Request
from tfrig_ps.agent import Agent, NotYours

REQUEST_LIMIT_BYTES = 1 << 20


class AgentServer(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, agent: Agent, host: str, port: int) -> None:
        """An empty ``host`` stands for every interface."""
        self.agent = agent
        if not host and socket.has_dualstack_ipv6():
            self.address_family = socket.AF_INET6
        super().__init__((host, port), _Handler)

    def server_bind(self) -> None:
        if self.address_family == socket.AF_INET6:
            self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        super().server_bind()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1
    timeout = 60
    server: AgentServer

    def do_GET(self) -> None:
        """The agent's status. /health answers only once the node can start a server, and fails if it lost its GPUs."""
        agent = self.server.agent
        if self.path == "/health" and not agent.ready.wait(SERVER_START_SECONDS):
            self._answer(HTTPStatus.SERVICE_UNAVAILABLE, "it is still importing TensorFlow")
        else:
            status = agent.status()
            sick = self.path == "/health" and status.gpus_lost
            self._answer(HTTPStatus.SERVICE_UNAVAILABLE if sick else HTTPStatus.OK, status.model_dump_json())

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        # A web page cannot send this content type to another origin without asking first.
        is_json = self.headers.get("Content-Type") == "application/json"
        if not (is_json and re.fullmatch("[0-9]{1,9}", length) and int(length) <= REQUEST_LIMIT_BYTES):
            self.close_connection = True
            self._answer(HTTPStatus.BAD_REQUEST, f"send JSON of at most {REQUEST_LIMIT_BYTES} bytes")
            return
        try:
            body = self.rfile.read(int(length))
            if self.path == "/inspect":
                report: BaseModel = self.server.agent.inspect(Question.model_validate_json(body))
            else:
                report = self._act(Request.model_validate_json(body))
        except NotYours as error:
            self._answer(HTTPStatus.CONFLICT, str(error))
        except (ValidationError, TfrigError, OSError) as error:
            self._answer(HTTPStatus.UNPROCESSABLE_ENTITY, str(error))
        else:
            self._answer(HTTPStatus.OK, report.model_dump_json())

    def _act(self, request: Request) -> AgentStatus:
        agent = self.server.agent
        if self.path == "/launch" and request.launch:
            return agent.launch(request.run_id, request.launch)
        if self.path == "/poll":
            return agent.poll(request.run_id, request.takes_output)
        action = {"/lease": agent.lease, "/stop": agent.stop, "/release": agent.release}.get(self.path)
        if action is None:
            raise TfrigError(f"it does not know the request {self.path}")
        return action(request.run_id)

    def _answer(self, status: HTTPStatus, text: str) -> None:
        body = text.encode()
        self.send_response_only(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Two polls a second would bury the node's log."""
