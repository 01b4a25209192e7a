"""Ports for servers that start later than those who dial them."""

import socket
from contextlib import ExitStack, contextmanager

held = ExitStack()  # closed after each test


@contextmanager
def reserved_port():
    """Yield a port that refuses connections, and that only a deliberate bind can take."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def free_port():
    """Reserve a port until the test ends. Once let go, it could be handed out a second time."""
    return held.enter_context(reserved_port())
