"""What runs inside a Ray worker: the ClientApp, which arrives once and not with each message."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from flwr.app import Context, Message, RecordDict, UserConfigValue
from flwr.clientapp import ClientApp

from fedflower import privacy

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
        privacy.prepare_app_process()
        _here[:] = [self]
        if self.prepare:
            self.prepare(Context(run_id, 0, {}, RecordDict(), dict(self.run_config)))

    def __call__(self, message: Message, context: Context) -> Message:
        """Answer a message. Flower refuses a change to the run-config in its own context."""
        config = dict(self.run_config)
        own = Context(context.run_id, context.node_id, context.node_config, context.state, config)
        return self.app(message, own)


def installed() -> HostedApp:
    """Return the app of this process. Ray pickles this function as its name."""
    return _here[0]
