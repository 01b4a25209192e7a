"""``fedflower client``: hosting a Flower ClientApp, fedflower's or the operator's own."""

from collections.abc import Mapping

from flwr.app import Context, Message, MessageType, RecordDict
from flwr.clientapp import ClientApp

from fedflower.client import run_spec
from fedflower.config.settings import Value
from fedflower.core.import_paths import is_plugin, pinned
from fedflower.core.plugins import load
from fedflower.deployment import discovery
from fedflower.engines.grpc.identity import Identity
from fedflower.engines.grpc.node import Refusal
from fedflower.errors import InputError, setting_error
from fedflower.runs.deployment import Registration


class ClientHost:
    """Keeps an app warm, with one ``Context`` for as long as the process lives."""

    def __init__(
        self, identity: Identity, app: ClientApp, config: Mapping[str, Value], *, is_ours: bool
    ) -> None:
        self._identity, self._app, self._is_ours = identity, app, is_ours
        self._node_config = {"partition-id": identity.number, **config}
        self._state = RecordDict()

    def answer(self, message: Message) -> Message:
        """Return the app's reply to a message from the parent."""
        try:
            if self._is_ours:
                run_spec.read(run_spec.text_of(message))
                return self._app(message, self._context(message, {}))
            return self._answer_by_theirs(message)
        except InputError as error:
            raise Refusal(str(error)) from None

    def _answer_by_theirs(self, message: Message) -> Message:
        run_config: dict[str, Value] = {}
        if text := run_spec.text_of(message):
            settings = run_spec.read(text).settings
            run_config = {key: value for key, value in settings.items() if value != ""}
            del message.content[run_spec.RECORD]
            if message.metadata.message_type == MessageType.QUERY:
                return discovery.registration_reply(
                    [Registration(self._identity.number, None, None)], message
                )
        return self._app(message, self._context(message, run_config))

    def _context(self, message: Message, run_config: dict[str, Value]) -> Context:
        partitions = {"num-partitions": run_config["clients"]} if "clients" in run_config else {}
        node = self._identity.node_id, partitions | self._node_config
        return Context(message.metadata.run_id, *node, self._state, run_config)


def load_app(spec: str) -> ClientApp:
    """Return the operator's own ClientApp."""
    if not is_plugin(spec):
        raise setting_error("app", spec, "write it as MODULE:NAME or FILE.py:NAME.")
    plugin = load("app", pinned(spec))
    if not isinstance(plugin.target, ClientApp):
        raise plugin.refusal(f"it is a {type(plugin.target).__name__}, not a Flower ClientApp.")
    return plugin.target
