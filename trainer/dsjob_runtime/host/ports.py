"""Choose ports that will still be free when their servers start to listen."""

import contextlib
import random
import socket
from collections.abc import Iterator

# Below PyTorch's default ports, Kubernetes' node ports and Linux's ephemeral range.
_QUIET_PORTS = range(20000, 29400)
_TRIES = 100


@contextlib.contextmanager
def reserved_port(host: str) -> Iterator[int]:
    """Hold a port, so that Linux does not assign it to a bind to port 0.

    A server that binds it explicitly with SO_REUSEADDR, as asyncio's do, can still listen on it.
    """
    with _socket_for(host) as holder:
        holder.bind((host, 0))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        yield holder.getsockname()[1]


def free_port(host: str) -> int:
    """Return an unused port outside the ephemeral range, if there is one.

    This is for a server that starts seconds later and might not be able to share a reserved port.
    """
    for port in random.sample(_QUIET_PORTS, _TRIES):
        with _socket_for(host) as probe, contextlib.suppress(OSError):
            probe.bind(("", port))  # PyTorch listens on every address
            return port
    with reserved_port(host) as port:
        return port


def _socket_for(host: str) -> socket.socket:
    return socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
