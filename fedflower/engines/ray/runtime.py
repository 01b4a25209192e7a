"""Running Flower's simulation engine with our own queue of messages and our own workers."""

import queue
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future

from flwr.app import Context, Message
from flwr.serverapp import Grid, ServerApp

from fedflower.engines.base_grid import misaddressed
from fedflower.engines.internals import flower_simulation
from fedflower.engines.internals.flower_messages import set_message_id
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
        self.ready: Future[Grid] = Future()  # done once all nodes are registered

    def simulate(self, nodes: int) -> None:
        """Run the engine until the dispatcher is closed."""
        server = ServerApp()

        @server.main()
        def lend(grid: Grid, _context: Context) -> None:
            self._grid.set_result(grid)
            self._dispatcher.closed.wait()

        try:
            flower_simulation.simulate(server, self._plan.app.app, nodes, self._run)
        except BaseException as error:
            cause = error
            while cause.__cause__:
                cause = cause.__cause__
            self._dispatcher.close(f"Flower's engine stopped ({cause}). --verbose shows its log.")
        finally:
            self._dispatcher.close()

    def _run(self, engine: flower_simulation.Engine) -> None:
        self.engine = engine
        grid = self._grid.result()
        self.ready.set_result(grid)
        self._await_ray()
        threads = [
            threading.Thread(target=self._work, args=(grid.run.run_id,), daemon=True)
            for _ in range(self._workers)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    def _work(self, run_id: int) -> None:
        try:
            worker = Worker(self._plan, run_id, self._dispatcher)
            try:
                self.engine.work(
                    _Lane(worker, self._dispatcher, self.engine), self._dispatcher.closed
                )
            finally:
                worker.stop()
        except Exception as error:
            self._dispatcher.close(f"Flower's engine stopped ({type(error).__name__}: {error}).")


class _Lane:
    """One worker as Flower's loop sees it: the queue of messages, a backend, that of replies."""

    _job: Job

    def __init__(
        self, worker: Worker, dispatcher: Dispatcher, engine: flower_simulation.Engine
    ) -> None:
        self._worker, self._dispatcher, self._engine = worker, dispatcher, engine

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
        if reply.metadata.reply_to_message_id != job.id or not self._engine.store_reply(reply):
            refusal = misaddressed(reply, job.message)
            set_message_id(refusal, str(uuid.uuid4()))
            self._engine.store_reply(refusal)
        self._dispatcher.finish(job)
