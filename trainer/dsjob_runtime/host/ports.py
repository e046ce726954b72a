"""Choosing ports that are still free when their servers come to listen."""

import contextlib
import random
import socket
from collections.abc import Iterator

# Below PyTorch's defaults, Kubernetes' node ports, and those that Linux gives out by itself.
_QUIET_PORTS = range(20000, 29400)
_TRIES = 100


@contextlib.contextmanager
def reserved_port(host: str) -> Iterator[int]:
    """Linux gives it to nobody who asks for any free port. A server that names it and sets
    SO_REUSEADDR, as asyncio's do, may listen on it."""
    with _socket_for(host) as holder:
        holder.bind((host, 0))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        yield holder.getsockname()[1]


def free_port(host: str) -> int:
    """For a server that listens seconds from now, and might not share a reserved port."""
    for port in random.sample(_QUIET_PORTS, _TRIES):
        with _socket_for(host) as probe, contextlib.suppress(OSError):
            probe.bind(("", port))  # PyTorch listens on every address
            return port
    with reserved_port(host) as port:
        return port


def _socket_for(host: str) -> socket.socket:
    return socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
