"""The inside of Flower's simulation engine, and the one part of it that we replace.

Flower's ``run_api`` polls every node's messages ten times a second, keeps dead actors in its
pool, and ends by shutting Ray down. A function of ours takes its place. The nodes, their
contexts, the message store, the worker loop and the actors remain Flower's.
"""

import threading
from collections.abc import Callable, Iterable
from typing import Any

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.server.superlink.fleet.vce import vce_api
from flwr.serverapp import ServerApp
from flwr.simulation import run_simulation  # deprecated
from flwr.simulation.ray_transport.ray_actor import ClientAppActor

from fedflower.engines.internals import replaced


class Engine:
    """What Flower hands to ``run_api``, in the order of its arguments."""

    def __init__(
        self,
        _app: object,
        _backend: object,
        _nodes: object,
        store: Any,
        contexts: Any,
        _stop: object,
        metrics: Any,
    ) -> None:
        self._store, self._contexts, self._metrics = store.state(), contexts, metrics

    def work(self, lane: Any, stop: threading.Event) -> None:
        """Run Flower's worker loop on a lane: it has ``get``, ``process_message`` and ``put``."""
        vce_api.worker(lane, lane, self._contexts, lane, stop, self._metrics)

    def store_reply(self, reply: Message) -> bool:
        """Offer a reply to the message store, and tell whether it was taken."""
        return bool(self._store.store_message_res(reply))

    def delete(self, message_ids: Iterable[str]) -> None:
        """Remove messages and any replies from the store, which then refuses late ones."""
        self._store.delete_messages(set(message_ids))


def simulate(
    server: ServerApp, client: ClientApp, nodes: int, run: Callable[[Engine], None]
) -> None:
    """Call ``run_simulation``, with ``run`` in place of its ``run_api``."""
    with replaced(vce_api, "run_api", lambda *arguments: run(Engine(*arguments))):
        run_simulation(server, client, nodes)


class Actor:
    """One of Flower's Ray actors. Its methods return Ray's futures."""

    def __init__(self, resources: dict[str, float], install: Callable[[], None]) -> None:
        kind: Any = ClientAppActor
        placed = kind.options(**resources, scheduling_strategy="SPREAD")
        self.handle = placed.remote(on_actor_init_fn=install)

    def ready(self) -> Any:
        """Return what is done once the actor has started."""
        return self.handle.__ray_ready__.remote()

    def run(self, app: Callable[[], object], message: Message, context: Context) -> Any:
        """Return what will be the node's id, the reply and the node's new context."""
        return self.handle.run.remote(app, message, str(context.node_id), context)


def would_fail_again(error: Exception) -> bool:
    """Tell whether an actor died of an exception in ``install``."""
    return bool(getattr(error, "actor_init_failed", False))
