"""A node behind a slow network: a relay holds back all its gRPC traffic by the seconds given, each way."""

import asyncio
import sys
import time
from contextlib import suppress
from functools import partial

from tfrig.common.protocol import AGENT_PORT_OFFSET, GRPC_PORT

HIDDEN_PORT = GRPC_PORT + 100


async def carry(source: asyncio.StreamReader, sink: asyncio.StreamWriter, delay_seconds: float) -> None:
    """Reading goes on while earlier bytes wait, so the delay does not limit the bandwidth."""
    held: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

    async def read() -> None:
        with suppress(OSError):
            while data := await source.read(1 << 20):
                held.put_nowait((time.monotonic() + delay_seconds, data))
        held.put_nowait((0, b""))

    reading = asyncio.create_task(read())
    with suppress(OSError):
        while (entry := await held.get())[1]:
            await asyncio.sleep(entry[0] - time.monotonic())
            sink.write(entry[1])
            await sink.drain()
    reading.cancel()
    sink.close()


async def relay(port: int, delay_seconds: float, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        node_reader, node_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(carry(reader, node_writer, delay_seconds), carry(node_reader, writer, delay_seconds))
    writer.close()


async def main() -> None:
    node = await asyncio.create_subprocess_exec(sys.executable, "-m", "tfrig_ps", f"--port={HIDDEN_PORT}")
    for offset, delay_seconds in ((0, float(sys.argv[1])), (AGENT_PORT_OFFSET, 0)):
        await asyncio.start_server(partial(relay, HIDDEN_PORT + offset, delay_seconds), port=GRPC_PORT + offset)
    sys.exit(await node.wait())


asyncio.run(main())
