"""A Flower ``Grid`` whose nodes dial in over gRPC."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from flwr.app import Message

from fedflower.engines.base_grid import BaseGrid
from fedflower.engines.grpc import protocol
from fedflower.engines.grpc.addresses import Address
from fedflower.engines.grpc.certificates import Credentials
from fedflower.engines.grpc.flow import Request
from fedflower.engines.grpc.identity import Identity
from fedflower.engines.grpc.listener import REVOKED, Listener
from fedflower.engines.grpc.loop import event_loop, share_heap, submit
from fedflower.engines.internals.flower_messages import assume_identity, set_message_id
from fedflower.errors import InputError


class GrpcGrid(BaseGrid):
    """The nodes that are connected to this process. Any thread may use it.

    A node that is lost, or cut off for breaking the protocol, gives an error reply to each of
    its open messages. Deadlines are the caller's: nothing enforces a message's TTL. A large reply
    waits at its sender until the caller waits for it, or tries to pull it.
    """

    def __init__(self, listener: Listener, port: int) -> None:
        self.port = port
        self._listener = listener
        self._numbers = itertools.count(1)
        self._requests: dict[str, Request] = {}

    @property
    def bytes_sent(self) -> int:
        """Bytes sent to all nodes so far, without what HTTP/2 and TLS add."""
        return self._listener.traffic.sent

    @property
    def bytes_received(self) -> int:
        """Bytes received from all nodes so far, without what HTTP/2 and TLS add."""
        return self._listener.traffic.received

    def get_node_ids(self) -> list[int]:
        """Return the ids of the connected nodes, in order."""
        return sorted(self._listener.links.copy())

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        """Queue the messages, and return the ids of those whose node is connected."""
        ids = []
        for message in messages:
            if link := self._listener.links.get(message.metadata.dst_node_id):
                number = next(self._numbers)
                ids.append(str(number))
                set_message_id(message, ids[-1])
                self._requests[ids[-1]] = request = Request(number, message)
                event_loop().call_soon_threadsafe(link.post, request)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """Hand over the replies that have come to these messages, once."""
        replies, unanswered = [], []
        for request in filter(None, map(self._requests.get, message_ids)):
            if request.reply is None:
                unanswered.append(request)
            elif self._requests.pop(str(request.number), None):
                self._listener.intake.release(request)
                replies.append(request.reply)
        if not replies:
            self._listener.intake.admit_one_of(unanswered)
        return replies

    def wait_for_reply(self, message_id: str, seconds: float) -> None:
        """Return as soon as the reply can be pulled, or after ``seconds``."""
        if request := self._requests.get(message_id):
            self._listener.intake.await_reply(request)
            request.settled.wait(seconds)

    @property
    def has_queue(self) -> bool:
        """True: large replies wait at their senders."""
        return True

    def started_at(self, message_id: str) -> float | None:
        """Return when a message was pushed, plus the time for which its reply was held back."""
        request = self._requests.get(message_id)
        return request.started_at if request else None

    def abandon(self, message_id: str) -> None:
        """Give up on a message. A node that has not started on it never will."""
        if request := self._requests.pop(message_id, None):
            if request.reply is None and (link := self._listener.links.get(request.node_id)):
                link.note_miss()
            request.drop()
            self._listener.intake.release(request)

    def unavailable(self, node_ids: Iterable[int]) -> set[int]:
        """Return the nodes that are not connected, or still busy after missing a deadline."""
        links = {node_id: self._listener.links.get(node_id) for node_id in node_ids}
        return {node_id for node_id, link in links.items() if link is None or link.is_busy}

    def at_work(self) -> set[int]:
        """Return the nodes that have a message to answer."""
        return {each.node_id for each in self._requests.copy().values() if each.reply is None}

    def announce_work(self, until: float = math.inf) -> None:
        """Tell nodes that have a choice of parents that this one is at work, up to a time."""
        self._listener.at_work_until = until

    def dismiss_revoked(self) -> None:
        """Disconnect the nodes whose certificates have been revoked since they joined."""
        for link in self._listener.links.copy().values():
            if link.certificate and self._listener.is_revoked(link.certificate):
                self.dismiss(link.node.node_id, REVOKED)

    def dismiss(self, node_id: int, reason: str) -> None:
        """Disconnect a node, so that it stops with this reason.

        It may be started again and join; ``admit`` is what keeps a node out.
        """
        if link := self._listener.links.pop(node_id, None):
            reason = protocol.words(reason)
            final_frame = protocol.DISMISSED + reason.encode()
            event_loop().call_soon_threadsafe(link.close, final_frame, f"it was refused: {reason}")
            self._listener.note_refusal(link.node, reason)

    def take_refusals(self) -> dict[Identity, str]:
        """Return why nodes have been refused or dismissed since the last call."""
        noted = self._listener.refusals
        return dict(noted.popleft() for _ in range(len(noted)))


@contextmanager
def listen(
    address: str | int,
    identity: Identity,
    credentials: Credentials | None,
    *,
    admit: Callable[[Identity], str | None] = lambda node: None,
    say: Callable[[str], None] = lambda event: None,
    is_revoked: Callable[[bytes], bool] = lambda certificate: False,
) -> Iterator[GrpcGrid]:
    """Be the parent of the nodes that dial ``address``.

    Leaving the block says goodbye to them. Leaving it by an exception does not, so they wait
    for a parent that resumes.

    Parameters
    ----------
    address
        ``HOST:PORT``, or a port on loopback. Port 0 takes a free one.
    credentials
        With ``None`` the wire is plain text, and a node is whoever it claims to be.
    admit
        Returns the reason to refuse a node, or ``None``.
    say
        Logs a line when a node joins, leaves or is refused. Like ``admit``, it is called on
        the thread that does all networking, and must not block.
    is_revoked
        Tells whether a certificate, in PEM, is no longer valid.
    """
    place = Address.parse(address)
    if identity.role == "client":
        raise InputError(f"{identity} cannot be a parent; only the cloud and edges listen.")
    if credentials is not None:
        credentials.require_usable(identity)
    place.require_free()
    assume_identity(protocol.RUN_ID)
    share_heap()
    listener = Listener(identity, credentials, admit, say, is_revoked)
    try:
        yield GrpcGrid(listener, submit(listener.start(place)).result())
        submit(listener.say_goodbye()).result()
    finally:
        submit(listener.stop()).result()
