"""What runs inside a Ray worker: the ClientApp, which arrives once and not with each message."""

import gc
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import ray.util
from flwr.app import Array, Context, Message, RecordDict, UserConfigValue
from flwr.clientapp import ClientApp

from fedflower.engines.internals import telemetry

IN_PLACE_BYTES = 2**20

_here: list["HostedApp"] = []


@dataclass(frozen=True)
class HostedApp:
    """A ClientApp with a run-config, for which ``run_simulation`` has no argument.

    ``prepare`` is called in each worker before its first message, with a context of no node.
    """

    app: ClientApp
    run_config: Mapping[str, UserConfigValue]
    prepare: Callable[[Context], object] | None = None

    def install(self, run_id: int) -> None:
        """Become the app of this process."""
        telemetry.prepare_app_process()
        send_arrays_in_place()
        _here[:] = [self]
        if self.prepare:
            self.prepare(Context(run_id, 0, {}, RecordDict(), dict(self.run_config)))

    def __call__(self, message: Message, context: Context) -> Message:
        """Answer a message. Flower refuses a change to the run-config in its own context."""
        gc.collect(1)  # earlier messages hang in the reference cycles of Flower's record views
        config = dict(self.run_config)
        with_config = Context(
            context.run_id, context.node_id, context.node_config, context.state, config
        )
        reply = self.app(message, with_config)
        context.state = with_config.state  # the app may have replaced it
        return reply


def installed() -> HostedApp:
    """Return the app of this process. Ray pickles this function as its name."""
    return _here[0]


def send_arrays_in_place() -> None:
    """Have Ray write large arrays straight to shared memory; bytes it would first copy twice."""
    ray.util.register_serializer(Array, serializer=_packed, deserializer=_unpacked)


def _packed(array: Array) -> tuple[Any, ...]:
    data = np.frombuffer(array.data, np.uint8) if len(array.data) > IN_PLACE_BYTES else array.data
    return array.dtype, array.shape, array.stype, data


def _unpacked(fields: tuple[Any, ...]) -> Array:
    dtype, shape, stype, data = fields
    return Array(dtype, tuple(shape), stype, bytes(data))
