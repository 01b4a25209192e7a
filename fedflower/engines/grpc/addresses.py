"""Where a parent listens."""

import errno
import ipaddress
import os
import re
import socket
from dataclasses import dataclass

from fedflower.errors import InputError

LOOPBACK = "127.0.0.1"
LABEL = r"[a-z0-9_][a-z0-9_-]{0,62}"


@dataclass(frozen=True)
class Address:
    """A host, in the form that ``canonical_host`` gives, and a port."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @classmethod
    def parse(cls, text: str | int) -> "Address":
        """Read ``HOST:PORT`` or ``[IPV6]:PORT``. A port without a host is on loopback."""
        match = re.fullmatch(r"(?:(\[.+\]|[^:]*):)?([0-9]{1,5})", str(text))
        host = match and canonical_host(match[1] or LOOPBACK)
        if not match or not host or int(match[2]) >= 2**16:
            raise InputError(
                f"{text!r} is not an address. Give HOST:PORT, [IPV6]:PORT or, for this machine, "
                "a port alone. A port is at most 65535."
            )
        return cls(host, int(match[2]))

    @property
    def is_local(self) -> bool:
        """Whether dialling it stays on this machine."""
        try:
            address = ipaddress.ip_address(self.host)
        except ValueError:
            return self.host.rpartition(".")[2] == "localhost"
        return address.is_loopback or address.is_unspecified

    def require_free(self) -> None:
        """Raise ``InputError`` with the reason if no server could listen here.

        gRPC gives no reason, and is content with one of a name's addresses when another
        program has the rest.
        """
        try:
            found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
            attempts = (_bind_fault(family, place) for family, *_, place in found)
            faults = [fault for fault in attempts if fault]
            if taken := [fault for fault in faults if fault.errno == errno.EADDRINUSE]:
                raise taken[0]
            if len(faults) == len(found):
                raise faults[0]
        except OSError as error:
            raise InputError(f"Cannot listen on {self}: {error.strerror}.") from None


def canonical_host(text: str) -> str | None:
    """Return a host name or an IP address in canonical form, or ``None`` if it is neither."""
    try:
        return str(ipaddress.ip_address(text.removeprefix("[").removesuffix("]")))
    except ValueError:
        name = text.lower().removesuffix(".")
        return name if re.fullmatch(rf"{LABEL}(\.{LABEL})*", name) else None


def _bind_fault(family: socket.AddressFamily, place: tuple[object, ...]) -> OSError | None:
    try:
        with socket.socket(family) as trial:
            if os.name == "posix":  # as gRPC does, so that a parent can restart at once
                trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            trial.bind(place)
    except OSError as error:
        return error
    return None
