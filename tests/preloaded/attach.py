"""Stands in for a Python process: it hands its streams, arguments and surroundings to one that is running already."""

import json
import os
import socket
import sys

address, *arguments = sys.argv[1:]
with socket.socket(socket.AF_UNIX) as helper:
    helper.connect(address)
    socket.send_fds(helper, [json.dumps([arguments, dict(os.environ), os.path.abspath(".")]).encode()], [0, 1, 2])  # noqa: PTH100
    sys.exit(int(helper.recv(8) or 1))
