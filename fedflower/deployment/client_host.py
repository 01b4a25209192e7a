"""``fedflower client``: hosting a Flower ClientApp, fedflower's or the operator's own."""

from collections.abc import Mapping

from flwr.app import Context, Message, MessageType, RecordDict
from flwr.clientapp import ClientApp

from fedflower.client import run_spec
from fedflower.config.settings import UNSET, Value
from fedflower.deployment import discovery, flower_app
from fedflower.deployment.flower_app import AppSpec, FlowerApp
from fedflower.engines.grpc.identity import Identity
from fedflower.engines.grpc.node import Refusal
from fedflower.errors import InputError, plain
from fedflower.runs.deployment import Registration

COUNTS = ("local-epochs", "warmup-rounds")  # floats in our settings, and mostly ints in an app's


class ClientHost:
    """Keeps an app warm, and its ``context.state``. ``theirs`` is ``None`` for fedflower's own."""

    def __init__(
        self,
        identity: Identity,
        app: ClientApp,
        config: Mapping[str, Value],
        theirs: FlowerApp | None = None,
    ) -> None:
        self._identity, self._app, self._theirs = identity, app, theirs
        self._node_config = {"partition-id": identity.number, **config}
        self._state, self._run = RecordDict(), ""

    def answer(self, message: Message) -> Message:
        """Return the app's reply to a message from the parent."""
        try:
            if spec := AppSpec.of(message):
                return self._in_its_own_run(message, spec)
            if self._theirs:
                return self._in_our_run(message, self._theirs)
            run_spec.read(run_spec.text_of(message))
            return self._called(message, {}, None)
        except InputError as error:
            raise Refusal(str(error)) from None

    def _in_its_own_run(self, message: Message, spec: AppSpec) -> Message:
        name = self._theirs and self._theirs.name
        if not self._theirs or (name and spec.name and name != spec.name):
            its = f" {plain(spec.name)!r}" if spec.name else ""
            raise InputError(f"the cloud runs the Flower app{its}. Give this client it with --app.")
        if spec.run != self._run:
            self._state, self._run = RecordDict(), spec.run
        del message.content[flower_app.RECORD]
        if discovery.is_query(message):
            return self._registered(message)
        return self._called(message, dict(spec.run_config), spec.clients)

    def _in_our_run(self, message: Message, app: FlowerApp) -> Message:
        run_config: dict[str, Value] = dict(app.defaults or {})
        if not (text := run_spec.text_of(message)):
            return self._called(message, run_config, None)
        for key, value in run_spec.read(text).settings.items():
            is_count = key in COUNTS and isinstance(value, float) and value.is_integer()
            run_config |= {} if value == UNSET else {key: int(value) if is_count else value}
        del message.content[run_spec.RECORD]
        if message.metadata.message_type == MessageType.QUERY:
            return self._registered(message)
        return self._called(
            message, run_config, run_config.get("max-clients", run_config["clients"])
        )

    def _registered(self, query: Message) -> Message:
        return discovery.registration_reply(
            [Registration(self._identity.number, None, None)], query
        )

    def _called(
        self, message: Message, run_config: dict[str, Value], clients: Value | None
    ) -> Message:
        node_config = ({"num-partitions": clients} if clients else {}) | self._node_config
        where = message.metadata.run_id, self._identity.node_id
        context = Context(*where, node_config, self._state, run_config)
        try:
            return self._app(message, context)
        finally:
            self._state = context.state  # the app may have replaced it
