"""A node's main loop: connect to the parent, and answer its messages."""

import logging
import math
from collections.abc import Callable, Sequence
from concurrent.futures import wait

from flwr.app import Error, Message

from fedflower.engines.grpc import protocol
from fedflower.engines.grpc.addresses import Address
from fedflower.engines.grpc.certificates import Credentials, watching_expiry
from fedflower.engines.grpc.codec import Packet
from fedflower.engines.grpc.dialler import Dialler
from fedflower.engines.grpc.identity import Identity
from fedflower.engines.grpc.job_queue import Job, JobQueue
from fedflower.engines.grpc.loop import event_loop, submit
from fedflower.engines.internals.flower_messages import CLIENT_APP_RAISED, assume_identity
from fedflower.errors import FedflowerError, InputError


class Refusal(InputError):  # noqa: N818
    """Raised by a handler that cannot work for this parent. Both sides learn the reason."""


def serve(
    parent: str | int | Sequence[str | int],
    identity: Identity,
    credentials: Credentials | None,
    handle: Callable[[Message], Message],
    *,
    say: Callable[[str], None] = lambda event: None,
    patience: float | None = None,
    is_between_rounds: Callable[[Message], bool] = lambda message: True,
    on_heartbeat: Callable[[float], None] = lambda sent_at: None,
) -> None:
    """Answer a parent's messages, one at a time, until it says goodbye.

    Parameters
    ----------
    parent
        ``HOST:PORT``, or a port on loopback. It is dialled again whenever it is lost. Of
        several, each is the fallback of the one before.
    credentials
        With ``None`` the wire is plain text, and the parent is whoever answers.
    handle
        Returns the reply to a message; an exception becomes an error reply. It runs in the
        calling thread, where Ctrl-C reaches it. Nothing else interrupts it.
    say
        Logs a line for each change of state. It may be called on the thread that does all
        networking, and must not block.
    patience
        Seconds to go on without a parent. By default there is no limit.
    is_between_rounds
        Tells at which messages the node may leave for an earlier parent that has returned.
    on_heartbeat
        Is called like ``say`` whenever an edge's parent has confirmed that it is still joined,
        with the ``time.monotonic()`` at which the edge asked.

    Raises
    ------
    InputError
        If the parent refuses this node, or does not fit it, or ``handle`` raises ``Refusal``.
    RunError
        When patience runs out.
    """
    given = [parent] if isinstance(parent, str | int) else parent
    addresses = list(dict.fromkeys(map(Address.parse, given)))
    if not all(address.port for address in addresses):
        raise InputError(f"{parent!r} is not a parent's address: nobody listens on port 0.")
    if identity.role == "cloud":
        raise InputError("The cloud has no parent; only edges and clients dial.")
    if credentials is not None:
        credentials.require_usable(identity)
    assume_identity(protocol.RUN_ID)
    job_queue = JobQueue(is_between_rounds)
    limit = math.inf if patience is None else patience
    dialler = Dialler(addresses, identity, credentials, job_queue, say, limit, on_heartbeat)
    dialling = submit(dialler.run())
    try:
        dialling.add_done_callback(lambda _: job_queue.jobs.put(None))
        with watching_expiry(credentials, say):
            while job := job_queue.jobs.get():
                _work(job, job_queue, handle, say)
                del job  # an idle node need not hold a model
        dialling.result()
    except Refusal:
        wait([dialling], protocol.PARTING_SECONDS)
        raise
    finally:
        dialling.cancel()


def _work(
    job: Job, job_queue: JobQueue, handle: Callable[[Message], Message], say: Callable[[str], None]
) -> None:
    def finish(packet: Packet | None, last: bool = False) -> None:
        event_loop().call_soon_threadsafe(job_queue.finish, job, packet, last)

    def failure(reason: str) -> Packet:
        error = Error(CLIENT_APP_RAISED, protocol.words(reason))
        return Packet.of(Message(error, reply_to=job.message))

    if not job_queue.wants(job):
        return finish(None)
    try:
        allowed = job.size.with_statistics(job.message)  # before the handler takes records out
        reply = handle(job.message)
        if not isinstance(reply, Message):
            raise TypeError(f"the reply is a {type(reply).__name__}, not a Message")
        packet = Packet.of(reply)
        # The parent would cut the connection; this way the node keeps its place.
        if excess := packet.size.excess_over(allowed):
            raise FedflowerError(f"it made {excess}")
    except Refusal as refusal:
        finish(failure(str(refusal)), last=True)
        raise
    except FedflowerError as error:
        say(f"Could not answer a message: {protocol.words(error)}")
        packet = failure(str(error))
    except Exception as error:
        logging.getLogger("flwr").exception("Could not answer a message")
        packet = failure(f"{type(error).__name__}: {error}")
    return finish(packet)
