"""Ports, against the kernel's own way of giving them out."""

import asyncio
import contextlib
import socket

from dsjob_runtime.host import ports
from dsjob_runtime.host.http import serve_pages

HOST = "127.0.0.1"


def given_out(count):
    """What others get when they ask for any port, as MPI and gloo do."""
    for _ in range(count):
        with socket.create_server((HOST, 0)) as server:
            yield server.getsockname()[1]


def test_a_reserved_port_is_given_to_no_other_and_can_be_served():
    async def serve(port):
        async with await serve_pages(HOST, port, {}) as server:
            return server.sockets[0].getsockname()[1]

    with contextlib.ExitStack() as stack:
        reserved = [stack.enter_context(ports.reserved_port(HOST)) for _ in range(200)]
        assert len(set(reserved).difference(given_out(2000))) == 200
        assert asyncio.run(serve(reserved[0])) == reserved[0]


def test_a_free_port_is_not_given_out_while_its_server_starts():
    assert {ports.free_port(HOST) for _ in range(500)}.isdisjoint(given_out(2000))


def test_a_port_in_use_at_another_address_is_not_free(monkeypatch):
    with socket.create_server(("127.0.0.2", 0)) as server:
        taken = server.getsockname()[1]
        monkeypatch.setattr(ports, "_QUIET_PORTS", [taken] * ports._TRIES)
        assert ports.free_port(HOST) != taken
