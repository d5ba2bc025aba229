"""A tf.distribute.Server that someone else started: what can be asked of it, without importing TensorFlow."""

import re
import threading
import time
from concurrent.futures import Future
from typing import Any, NamedTuple

import grpc
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

from tfrig.common.job import Address
from tfrig.common.protocol import HEARTBEAT_TIMEOUT_SECONDS, Launch, endpoint
from tfrig_trainer.nodes.call_thread import in_background
from tfrig_trainer.nodes.client import POLL_SECONDS, NodeClient, Unreachable
from tfrig_trainer.nodes.loss import Cause, NodeLoss

#: RegisterGraphRequest{graph_def{versions{min_consumer: 2**31 - 1}}}. No call returns a server's version, but
#: its refusal of a graph from the future names it.
_GRAPH_FROM_THE_FUTURE = bytes.fromhex("1208 2206 10ffffffff07")


class Device(NamedTuple):
    task: str  # such as "worker 1"
    kind: str
    incarnation: int  # drawn at random when the server starts


class PlainServer:
    """Calls raise grpc.RpcError."""

    def __init__(self, host: str, port: int) -> None:
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        self._channel = grpc.insecure_channel(endpoint(host, port), options)

    def own_devices(self) -> list[Device]:
        return _devices(self._call("WorkerService/GetStatus", b""))

    def cluster_devices(self) -> list[Device]:
        """The devices of every task in the server's own spec. It answers only when they all do."""
        return _devices(self._call("MasterService/ListDevices", b""))

    def version(self) -> str | None:
        try:
            self._call("WorkerService/RegisterGraph", _GRAPH_FROM_THE_FUTURE)
        except grpc.RpcError as refusal:
            if named := re.search(r"for TensorFlow (\d+\.\d+\.\d+)", refusal.details() or ""):
                return named[1]
        return None

    def close(self) -> None:
        self._channel.close()

    def _call(self, method: str, request: bytes) -> bytes:
        return bytes(self._channel.unary_unary(f"/tensorflow.{method}")(request, timeout=HEARTBEAT_TIMEOUT_SECONDS))


class PlainClient(NodeClient):
    """It cannot be restarted or measured. Its heartbeat is that the same server keeps answering."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._server = PlainServer(address.host, address.port)
        try:
            self._devices = self._server.own_devices()
        except grpc.RpcError as error:
            self._server.close()
            raise Unreachable(error.details()) from error
        threading.Thread(target=self._beat, daemon=True).start()

    def launch(self, launch: Launch) -> Future[None]:
        """The server is used as it is."""
        return in_background(lambda: None)

    def _beat(self) -> None:
        while not self.lost:
            time.sleep(POLL_SECONDS)
            try:
                if self._server.own_devices() != self._devices:
                    self.lost = NodeLoss(Cause.PROCESS_ENDED, "its server was started anew")
            except grpc.RpcError:
                self.lost = NodeLoss(Cause.NO_ANSWER, "its server stopped answering")
        self._server.close()


def _fields(message: bytes) -> list[Any]:
    """TensorFlow's wheel has no Python classes for these messages, so they are read by field number."""
    return list(UnknownFieldSet(Empty.FromString(message)))


def _devices(response: bytes) -> list[Device]:
    devices = []
    for entry in _fields(response):
        attributes = {field.field_number: field.data for field in _fields(entry.data)}
        if name := re.match(r"/job:(\w+)/replica:\d+/task:(\d+)/", attributes[1].decode()):
            devices.append(Device(f"{name[1]} {name[2]}", attributes[2].decode(), attributes.get(6, 0)))
    return devices
