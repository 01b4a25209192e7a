"""A parent's gRPC server: it authenticates nodes and registers those that join."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

import grpc

from fedflower.engines.grpc import protocol
from fedflower.engines.grpc.addresses import Address
from fedflower.engines.grpc.certificates import Credentials, warn_of_expiry
from fedflower.engines.grpc.flow import Intake
from fedflower.engines.grpc.identity import PARENTS, Identity
from fedflower.engines.grpc.link import Link, Traffic
from fedflower.engines.grpc.protocol import ProtocolError, words
from fedflower.errors import InputError

OVER, REVOKED = "the run is over", "its certificate has been revoked"
MOST_REFUSALS = 1000


class Listener:
    """Keeps a ``Link`` for each node that has joined. Its coroutines are for the event loop."""

    def __init__(
        self,
        identity: Identity,
        credentials: Credentials | None,
        admit: Callable[[Identity], str | None],
        say: Callable[[str], None],
        is_revoked: Callable[[bytes], bool] = lambda certificate: False,
    ) -> None:
        self.is_revoked, self.at_work_until = is_revoked, 0.0
        self.links: dict[int, Link] = {}
        self.traffic, self.intake = Traffic(), Intake()
        self.say = say
        self.refusals: deque[tuple[Identity, str]] = deque(maxlen=MOST_REFUSALS)
        self._identity, self._credentials, self._admit = identity, credentials, admit
        self._server: Any = None
        self._streams: set[Link] = set()  # with those that were dismissed but have not hung up
        self._is_over = False

    async def start(self, address: Address) -> int:
        """Listen, and return the port."""
        join = {
            protocol.METHOD: grpc.stream_stream_rpc_method_handler(self._join),
            protocol.PROBE: grpc.unary_unary_rpc_method_handler(self._probe),
        }
        server = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler(protocol.SERVICE, join)],
            options=[
                *protocol.options(),
                ("grpc.so_reuseport", 0),
            ],
        )
        try:
            if (credentials := self._credentials) is None:
                port = server.add_insecure_port(str(address))
            else:
                tls = grpc.ssl_server_credentials(
                    [(credentials.key, credentials.certificate)],
                    credentials.authority,
                    require_client_auth=True,
                )
                port = server.add_secure_port(str(address), tls)
        except RuntimeError:
            raise InputError(f"Cannot listen on {address}. Is the port in use?") from None
        await server.start()
        self._server = server
        return int(port)

    async def say_goodbye(self) -> None:
        """Tell every node that the run is over, and wait until they have hung up."""
        self._is_over = True
        for link in self._streams:
            link.close(protocol.GOODBYE, OVER)
        for link in list(self._streams):
            await link.ended.wait()

    async def stop(self) -> None:
        """Close the port and every stream."""
        self.links.clear()
        for link in self._streams:
            link.fail("the parent has stopped")
        if self._server is not None:
            await self._server.stop(None)

    def note_refusal(self, node: Identity | str, reason: str) -> None:
        """Log a refusal, and keep it if the name is a node's. For any thread."""
        self.say(f"Refused {node}: {reason}")
        if isinstance(node, Identity):
            self.refusals.append((node, reason))

    async def _probe(self, request: bytes, context: Any) -> bytes:
        """Say whether an edge is still joined, to its heartbeat; else whether this is at work."""
        if request != protocol.HEARTBEAT:
            is_at_work = time.monotonic() < self.at_work_until and not self._is_over
            return protocol.WELCOME if is_at_work else protocol.GOODBYE
        node = Identity.named(self._name(context, dict(context.invocation_metadata())))
        link = self.links.get(node.node_id) if node else None
        if link is None or link.certificate != _certificate_in(context):
            return protocol.GOODBYE
        link.heard()
        return protocol.WELCOME

    async def _join(self, _frames: object, context: Any) -> None:
        stated = dict(context.invocation_metadata())
        name = self._name(context, stated)
        node = Identity.named(name)
        reason = self._refusal_reason(node, stated) if node else "that is not the name of a node"
        certificate = _certificate_in(context)
        reason = REVOKED if certificate and self.is_revoked(certificate) else reason
        if node is None or reason is not None:
            self.note_refusal(node or words(name) or "a node without a name", words(reason))
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, words(reason))
        elif self._is_over:
            await context.write(protocol.GOODBYE)
        elif holder := self.links.get(node.node_id):
            reason = f"another {node} is still connected"
            if not holder.is_contested:
                holder.is_contested = True
                self.say(f"Refused {node} for now: {reason}")
            await context.abort(grpc.StatusCode.ALREADY_EXISTS, reason)
        elif fault := await self._keep(Link(node, context, self.traffic, self.intake, certificate)):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, fault)

    async def _keep(self, link: Link) -> str | None:
        """Keep a node registered while its stream lasts, and return any protocol violation."""
        node, fault = link.node, None
        try:
            self.links[node.node_id] = link
            self._streams.add(link)
            self.say(f"{node} joined")
            if link.certificate:
                warn_of_expiry(link.certificate, self.say)
            await link.run()
        except ProtocolError as error:
            fault = f"it sent {error}"
        finally:
            self._streams.discard(link)
            was_present = self.links.get(node.node_id) is link
            if was_present:
                self.links.pop(node.node_id, None)
            link.fail(fault or "the connection was lost")
            if was_present and not self._is_over:
                self.say(f"Cut off {node}: {fault}" if fault else f"{node} left")
        return fault

    def _name(self, context: Any, stated: dict[str, str]) -> str:
        if self._credentials is None:
            return stated.get(protocol.NAME_KEY, "")
        names: list[bytes] = context.auth_context().get("x509_common_name", [])
        return names[0].decode(errors="replace") if len(names) == 1 else ""

    def _refusal_reason(self, node: Identity, stated: dict[str, str]) -> str | None:
        if (version := stated.get(protocol.VERSION_KEY)) != protocol.VERSION:
            return (
                f"it speaks protocol version {str(version)[:20]} and {self._identity} speaks "
                f"{protocol.VERSION}; install the same fedflower on both"
            )
        if (claim := stated.get(protocol.NAME_KEY)) != str(node):
            return f"it calls itself {str(claim)[:20]}, but its certificate is that of {node}"
        if self._identity.role not in PARENTS[node.role]:
            return f"{self._identity} cannot be the parent of {node}"
        return self._admit(node)


def _certificate_in(context: Any) -> bytes:
    return b"".join(context.auth_context().get("x509_pem_cert", []))
