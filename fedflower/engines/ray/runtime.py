"""The inside of Flower's simulation engine, and the one part of it that is exchanged.

Flower's ``run_api`` polls every node's messages ten times a second, keeps dead actors in its
pool, and ends by shutting Ray down. ``Runtime`` takes its place. The nodes, their contexts,
the message store, the worker loop and the actors remain Flower's.
"""

import queue
import threading
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any
from unittest import mock

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp
from flwr.server.superlink.fleet.vce import vce_api  # private; a test notices if these move
from flwr.serverapp import Grid, ServerApp
from flwr.simulation import run_simulation  # deprecated
from flwr.simulation.ray_transport.ray_actor import ClientAppActor  # private

from fedflower.engines.codes import UNKNOWN_ERROR
from fedflower.engines.ray.dispatch import Dispatcher, Job
from fedflower.engines.ray.workers import Plan, Worker


class Runtime:
    """One call of ``run_simulation``, whose ServerApp only lends out its Grid.

    ``await_ray`` returns once Ray can be used, or else closes the dispatcher.
    """

    def __init__(
        self, plan: Plan, workers: int, dispatcher: Dispatcher, await_ray: Callable[[], None]
    ) -> None:
        self._plan, self._workers = plan, workers
        self._dispatcher, self._await_ray = dispatcher, await_ray
        self._grid: Future[Grid] = Future()
        self._state: Any = None
        self.ready: Future[Grid] = Future()  # done once all nodes are registered

    def simulate(self, nodes: int) -> None:
        """Run the engine until the dispatcher is closed."""
        server = ServerApp()

        @server.main()
        def lend(grid: Grid, _context: Context) -> None:
            self._grid.set_result(grid)
            self._dispatcher.closed.wait()

        try:
            with mock.patch.object(vce_api, "run_api", self._run):
                run_simulation(server, self._plan.app.app, nodes)
        except BaseException as error:
            cause = error
            while cause.__cause__:
                cause = cause.__cause__
            self._dispatcher.close(f"Flower's engine stopped ({cause}). --verbose shows its log.")
        finally:
            self._dispatcher.close()

    def delete(self, message_ids: Iterable[str]) -> None:
        """Remove messages and any replies from Flower's store, which then refuses late ones."""
        self._state.delete_messages(set(message_ids))

    def _run(
        self,
        _app_fn: Callable[[], ClientApp],
        _backend_fn: object,
        _nodes_mapping: object,
        state_factory: Any,
        node_info_stores: Any,
        _f_stop: threading.Event,
        metrics: Any,
    ) -> None:
        self._state = state_factory.state()
        grid = self._grid.result()
        self.ready.set_result(grid)
        self._await_ray()
        threads = [
            threading.Thread(
                target=self._work, args=(grid.run.run_id, node_info_stores, metrics), daemon=True
            )
            for _ in range(self._workers)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    def _work(self, run_id: int, contexts: Any, metrics: Any) -> None:
        try:
            worker = Worker(self._plan, ClientAppActor, run_id, self._dispatcher)
            lane: Any = _Lane(worker, self._dispatcher, self._state)
            try:
                vce_api.worker(lane, lane, contexts, lane, self._dispatcher.closed, metrics)
            finally:
                worker.stop()
        except Exception as error:
            self._dispatcher.close(f"Flower's engine stopped ({type(error).__name__}: {error}).")


class _Lane:
    """One worker as Flower's loop sees it: the queue of messages, a backend, that of replies."""

    _job: Job

    def __init__(self, worker: Worker, dispatcher: Dispatcher, state: Any) -> None:
        self._worker, self._dispatcher, self._state = worker, dispatcher, state

    def get(self, timeout: float) -> Message:
        self._worker.start()  # first, so that no message waits here while another worker is free
        job = self._dispatcher.take()
        if job is None:
            raise queue.Empty
        self._job = job
        return job.message

    def process_message(self, _message: Message, context: Context) -> tuple[Message, Context]:
        return self._worker.serve(self._job, context)

    def put(self, reply: Message) -> None:
        job = self._job
        if job.abandoned:
            return
        if reply.metadata.reply_to_message_id != job.id or not self._state.store_message_res(reply):
            reason = "Flower refused the reply; build it as Message(content, reply_to=message)"
            refusal = Message(Error(UNKNOWN_ERROR, reason), reply_to=job.message)
            refusal.metadata.__dict__["_message_id"] = str(uuid.uuid4())  # as Flower's loop does
            self._state.store_message_res(refusal)
        self._dispatcher.finish(job)
