"""The connection between the launcher and an agent: mutual TLS with the job's certificate."""

import asyncio
import asyncio.sslproto
import contextlib
import socket
import ssl
from pathlib import Path
from typing import Any

from dsjob_runtime.wire import codec
from dsjob_runtime.wire.plan import IDENTITY_FILE
from dsjob_runtime.wire.protocol import ToAgent, ToLauncher

LINE_LIMIT = 4 << 20
_BACKLOG_BYTES = 4 << 20
_PEER_TIMEOUT_SECONDS = 30

# asyncio gives each TLS connection a buffer of this size. Its own 256 KiB would be most of a large
# job's launcher.
asyncio.sslproto.SSLProtocol.max_size = 16 << 10


def tls_context(job_files: str, *, server: bool) -> ssl.SSLContext:
    """Return a context that trusts only the job's certificate, so no host name check is needed."""
    identity = Path(job_files, IDENTITY_FILE)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_cert_chain(identity)
    context.load_verify_locations(identity)
    return context


class Channel:
    """Sends and receives protocol messages, one JSON line each."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self.own_address: str = writer.get_extra_info("sockname")[0]
        # TCP keepalive detects a lost node, and does not mistake a busy process for one.
        connection = writer.get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 10)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5)
        connection.setsockopt(
            socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _PEER_TIMEOUT_SECONDS * 1000
        )

    @property
    def congested(self) -> bool:
        """Whether the channel is closing or its send buffer is too full for optional messages."""
        return self._writer.is_closing() or (
            self._writer.transport.get_write_buffer_size() > _BACKLOG_BYTES
        )

    def send(self, message: ToAgent | ToLauncher) -> None:
        if not self._writer.is_closing():
            self._writer.write(codec.dumps_tagged(message))

    async def receive(self, expected: Any) -> Any:
        """Return the next message of the union `expected`, or None on EOF or an invalid one."""
        try:
            return codec.loads_tagged(expected, await self._reader.readuntil())
        except (OSError, EOFError, ValueError, asyncio.LimitOverrunError):
            return None

    def close(self) -> None:
        if not self._writer.is_closing():
            self._writer.close()

    async def flush_and_close(self) -> None:
        self.close()
        with contextlib.suppress(OSError, asyncio.TimeoutError):
            await asyncio.wait_for(self._writer.wait_closed(), 2)


async def connect(host: str, port: int, context: ssl.SSLContext) -> Channel:
    """Connect to the launcher.

    Only the TCP connect has a short timeout: its packet is dropped while the Service still points
    at an old launcher. DNS and a busy launcher's TLS handshake are worth waiting for.
    """
    loop = asyncio.get_running_loop()
    family, *_, address = (await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM))[0]
    connection = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    connection.setblocking(False)
    try:
        await asyncio.wait_for(loop.sock_connect(connection, address), 1)
    except BaseException:
        connection.close()
        raise
    streams = await asyncio.open_connection(
        sock=connection, ssl=context, server_hostname="", limit=LINE_LIMIT
    )
    return Channel(*streams)
