"""The queue between the server and the workers. Both sides are woken, so neither polls."""

import threading
import time
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

from flwr.app import Message

from fedflower.errors import RunError

START_SECONDS = 300.0  # for Ray, and again for each worker
GLANCE_SECONDS = 0.1  # between looks for a reason to give up; a reply ends the wait at once


@dataclass(eq=False)
class Job:
    """A message from when it is pushed until its reply is pulled."""

    id: str
    message: Message
    started: float | None = None
    answered: bool = False
    abandoned: bool = False


class Dispatcher:
    """Hands messages to workers in the order in which they were pushed."""

    def __init__(self) -> None:
        self.closed = threading.Event()
        self._lock = threading.Lock()
        self._pushed = threading.Condition(self._lock)
        self._answered = threading.Condition(self._lock)
        self._jobs: dict[str, Job] = {}
        self._queue: OrderedDict[str, Job] = OrderedDict()
        self._failure: str | None = None

    def submit(self, message: Message) -> None:
        """Queue a message that has its id."""
        job = Job(message.metadata.message_id, message)
        with self._lock:
            self._jobs[job.id] = self._queue[job.id] = job
            self._pushed.notify()

    def take(self) -> Job | None:
        """Wait for the next job, and start its clock. None means that the engine is stopping."""
        with self._lock:
            self._pushed.wait_for(lambda: self._queue or self.closed.is_set())
            if self.closed.is_set():
                return None
            _, job = self._queue.popitem(last=False)
            job.started = time.monotonic()
            return job

    def finish(self, job: Job) -> None:
        """Say that a job's reply can be pulled."""
        with self._lock:
            job.answered = True
            self._answered.notify_all()

    def started_at(self, message_id: str) -> float | None:
        """Return when a worker began on a message, or None while it waits for one."""
        job = self._jobs.get(message_id)
        return job.started if job else None

    def wait(self, message_id: str, seconds: float) -> None:
        """Return once a message has its reply, or after ``seconds``."""
        with self._lock:
            if job := self._jobs.get(message_id):
                self._answered.wait_for(lambda: job.answered or self.closed.is_set(), seconds)
        self.check()

    def collect(self, message_ids: Iterable[str]) -> list[str]:
        """Return those of the ids that no worker is still to answer, and forget them."""
        self.check()
        with self._lock:
            over = [i for i in message_ids if i not in self._jobs or self._jobs[i].answered]
            for each in over:
                self._jobs.pop(each, None)
        return over

    def abandon(self, message_id: str) -> None:
        """Forget a message. A worker that is busy with it notices, and stops."""
        with self._lock:
            self._queue.pop(message_id, None)
            if job := self._jobs.pop(message_id, None):
                job.abandoned = True

    def close(self, failure: str | None = None) -> None:
        """Stop handing out work, and wake everybody. Only the first cause is kept."""
        with self._lock:
            if not self.closed.is_set():
                self._failure = failure or "Flower's engine has stopped."
                self.closed.set()
            self._pushed.notify_all()
            self._answered.notify_all()

    def check(self) -> None:
        """Raise ``RunError`` if the engine has stopped; else the server would wait in vain."""
        if self._failure:
            raise RunError(self._failure)
