"""One of Flower's Ray actors, and what is done when it dies or hangs."""

import contextlib
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray
from flwr.app import Context, Error, Message
from ray.exceptions import GetTimeoutError, OutOfMemoryError, RayError, RayTaskError

from fedflower.engines.internals.flower_messages import UNKNOWN_ERROR
from fedflower.engines.internals.flower_simulation import Actor, would_fail_again
from fedflower.engines.ray import hosted
from fedflower.engines.ray.dispatch import GLANCE_SECONDS, START_SECONDS, Dispatcher, Job
from fedflower.errors import RunError

START_ATTEMPTS = 3
GRACE_SECONDS = 1.0  # the server's own deadline comes first, if it is watching


@dataclass(frozen=True)
class Plan:
    """What all the workers of a run share.

    ``deadline`` holds even for a message that the server has lost interest in, which would
    otherwise keep its worker, and so the queue, for ever.
    """

    app: hosted.HostedApp
    resources: dict[str, float]
    deadline: float
    warn: Callable[[str], None]


class _GivenUpError(Exception):
    """A wait for Ray was ended from our side."""


class _DeathError(Exception):
    """An actor is gone. The text says how, as a verb."""


class Worker:
    """Serves one job after another on an actor, which it replaces when it has to."""

    def __init__(self, plan: Plan, run_id: int, dispatcher: Dispatcher) -> None:
        self._plan, self._dispatcher = plan, dispatcher
        self._install = functools.partial(plan.app.install, run_id)
        self._actor: Actor | None = None
        hosted.send_arrays_in_place()

    def start(self) -> None:
        """Return once there is an actor with the app loaded, or the engine is stopping.

        If no actor can be had, that stops the engine: the run must not go on thinned out.
        """
        try:
            if self._actor is None and not self._dispatcher.closed.is_set():
                self._start()
        except Exception as error:
            self._dispatcher.close(f"a Ray worker could not start: {error}")

    def stop(self) -> None:
        """Kill the actor, busy or not."""
        actor, self._actor = self._actor, None
        if actor is not None:
            with contextlib.suppress(RayError):
                ray.kill(actor.handle)

    def serve(self, job: Job, context: Context) -> tuple[Message, Context]:
        """Return the reply and the node's new context. The app's own error is raised.

        A message whose worker dies gets a second one, since the client may not be the cause.
        """
        who = _client_name(job.message, context)
        try:
            try:
                return self._attempt(job, context)
            except _DeathError as death:
                self._replace(f"a Ray worker {death} while it served {who}", "tries that again")
            job.started = None  # a worker's start is not the client's time
            self.start()
            job.started = time.monotonic()
            return self._attempt(job, context)
        except _DeathError as death:
            self._replace(f"another Ray worker {death} while it served {who}", "takes its place")
            reason = f"its worker {death} twice; the client may crash, or need too much memory"
        except _GivenUpError:
            self._replace(f"{who} held its Ray worker past the deadline", "takes its place")
            reason = f"no reply within {self._plan.deadline:g} s"
        return Message(Error(UNKNOWN_ERROR, reason), reply_to=job.message), context

    def _attempt(self, job: Job, context: Context) -> tuple[Message, Context]:
        if self._actor is None or job.abandoned:
            raise _GivenUpError
        end = time.monotonic() + self._plan.deadline + GRACE_SECONDS
        call = self._actor.run(hosted.installed, job.message, context)
        try:
            _, reply, context = self._result(call, lambda: job.abandoned or time.monotonic() > end)
        except RayTaskError:
            raise
        except RayError as error:
            out_of_memory = isinstance(error, OutOfMemoryError)
            raise _DeathError("ran out of memory" if out_of_memory else "died") from error
        if not isinstance(reply, Message):
            raise TypeError(f"the ClientApp returned {type(reply).__name__}, not a Message")
        return reply, context

    def _replace(self, event: str, outcome: str) -> None:
        self.stop()
        if not self._dispatcher.closed.is_set():
            self._plan.warn(f"{event}; a new worker {outcome}")

    def _start(self) -> None:
        end = time.monotonic() + START_SECONDS
        for attempts_left in reversed(range(START_ATTEMPTS)):
            self._actor = Actor(self._plan.resources, self._install)
            try:
                self._result(self._actor.ready(), lambda: time.monotonic() > end)
                return
            except _GivenUpError:
                self.stop()
                raise RunError(
                    f"none was ready within {START_SECONDS:g} s. If the machine or the cluster "
                    "is full, lower workers."
                ) from None
            except RayError as error:
                self.stop()
                if would_fail_again(error):
                    raise RunError(str(error).strip().splitlines()[-1]) from error
                if not attempts_left:
                    raise RunError(
                        f"it died {START_ATTEMPTS} times. If memory is short, lower workers; "
                        "--verbose shows Ray's log."
                    ) from error

    def _result(self, call: Any, give_up: Callable[[], bool]) -> Any:
        while True:
            try:
                return ray.get(call, timeout=GLANCE_SECONDS)
            except GetTimeoutError:
                if give_up() or self._dispatcher.closed.is_set():
                    raise _GivenUpError from None


def _client_name(message: Message, context: Context) -> str:
    """Name the client that our strategies say the node is, or else the node."""
    for config in message.content.config_records.values() if message.has_content() else ():
        if "party-id" in config:
            return f"client-{config['party-id']!s}"
    return f"node {context.node_id}"
