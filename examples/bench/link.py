"""What plain TCP carries from one worker to another. Run it with --on workers."""

import json
import os
import socket
import time
from pathlib import Path

TOTAL_BYTES, PIECE_BYTES, WAIT_SECONDS = 4 << 30, 4 << 20, 60

config = json.loads(os.environ["TF_CONFIG"])
host, _, port = config["cluster"]["worker"][0].rpartition(":")
piece = bytearray(PIECE_BYTES)
socket.setdefaulttimeout(WAIT_SECONDS)

if config["task"]["index"] == 0:
    with socket.create_server((host, int(port))) as server, server.accept()[0] as connection:
        started, received = time.monotonic(), 0
        while count := connection.recv_into(piece):
            received += count
    measured = {"bytes_per_second": received / (time.monotonic() - started)}
    Path(os.environ["TFRIG_RUN_DIR"], "measured.json").write_text(json.dumps(measured))
else:
    deadline = time.monotonic() + WAIT_SECONDS
    while (sender := socket.socket()).connect_ex((host, int(port))):
        assert time.monotonic() < deadline, "the first worker never listened"
        time.sleep(0.1)
    with sender:
        for _ in range(TOTAL_BYTES // PIECE_BYTES):
            sender.sendall(piece)
