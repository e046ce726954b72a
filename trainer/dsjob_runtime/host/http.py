"""A minimal read-only HTTP server. It runs in the event loop, so its handlers need no locks."""

import asyncio
import contextlib
from collections.abc import Callable

Page = Callable[[], tuple[str, bytes]]  # returns the content type and the body


async def serve_pages(host: str | None, port: int, pages: dict[str, Page]) -> asyncio.Server:
    """Serve GET requests for `pages`, which maps a URL path to its handler."""

    async def respond(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        method, target, *_ = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").split(" ", 2)
        page = pages.get(target.partition("?")[0]) if method == "GET" else None
        status = "200 OK" if page else "404 Not Found"
        content_type, body = page() if page else ("text/plain", b"not found\n")
        writer.write(
            f"HTTP/1.1 {status}\r\nContent-Type: {content_type}\r\n"
            f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n".encode()
            + body
        )
        await writer.drain()

    async def handle(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        client_errors = (
            OSError,
            EOFError,
            ValueError,
            asyncio.LimitOverrunError,
            asyncio.TimeoutError,
        )
        with contextlib.closing(writer), contextlib.suppress(*client_errors):
            await asyncio.wait_for(respond(reader, writer), 10)

    return await asyncio.start_server(handle, host, port)
