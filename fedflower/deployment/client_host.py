"""``fedflower client``: hosting a Flower ClientApp, fedflower's or the user's."""

from collections.abc import Callable, Mapping

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fedflower.client import closing
from fedflower.client.run_spec import NodeSpec
from fedflower.config.settings import UNSET, Value
from fedflower.deployment import discovery
from fedflower.deployment.flower_app import FlowerApp
from fedflower.deployment.secure_site import SecureSite
from fedflower.engines.grpc.identity import Identity
from fedflower.engines.grpc.node import Refusal
from fedflower.engines.internals.flower_messages import set_run_id
from fedflower.errors import InputError, plain
from fedflower.runs.deployment import Registration

COUNTS = ("local-epochs", "warmup-rounds")  # floats in our settings, and mostly ints in an app's


class ClientHost:
    """Keeps an app warm, and its ``context.state``. ``user_app`` is ``None`` for fedflower's.

    A new run gets a new state, and ``forget`` drops whatever else the app has of the last.
    """

    def __init__(
        self,
        identity: Identity,
        app: ClientApp,
        config: Mapping[str, Value],
        user_app: FlowerApp | None = None,
        *,
        forget: Callable[[], None] = lambda: None,
        secure: SecureSite | None = None,
    ) -> None:
        self._secure = secure or SecureSite(identity)
        self._identity, self._app, self._user_app = identity, app, user_app
        self._node_config = {"partition-id": identity.number, **config}
        self._state, self._run_id, self._forget = RecordDict(), 0, forget

    def answer(self, message: Message) -> Message:
        """Return the app's reply to a message from the parent."""
        try:
            spec = NodeSpec.of(message)
            self._require_same_app(spec)
            if self._user_app is None:
                return self._call_app(message, spec, {})
            if discovery.is_query(message):
                registration = Registration(self._identity.number, None, None)
                return discovery.registration_reply([registration], message)
            if spec.training and closing.is_closing(message):
                return Message(RecordDict(), reply_to=message)
            for name in spec.records():
                message.content.pop(name, None)
            return self._call_app(message, spec, _run_config(spec, self._user_app))
        except InputError as error:
            raise Refusal(str(error)) from None

    def _require_same_app(self, spec: NodeSpec) -> None:
        if spec.app is None:
            return
        here, there = self._user_app and self._user_app.name, spec.app.name
        if self._user_app is None or (here and there and here != there):
            app = f"the Flower app {plain(there)!r}" if there else "a Flower app"
            raise InputError(f"the cloud runs {app}. Give this client that app with --app.")

    def _call_app(self, message: Message, spec: NodeSpec, run_config: dict[str, Value]) -> Message:
        if spec.run_id != self._run_id:
            self._state, self._run_id = RecordDict(), spec.run_id
            self._forget()
        set_run_id(message, spec.run_id)
        node_config = dict(self._node_config)
        if spec.max_clients:
            node_config.setdefault("num-partitions", spec.max_clients)
        context = Context(spec.run_id, self._identity.node_id, node_config, self._state, run_config)
        try:
            return self._secure.answer(message, spec, context, self._app)
        finally:
            self._state = context.state  # the app may have replaced it


def _run_config(spec: NodeSpec, app: FlowerApp) -> dict[str, Value]:
    """Return the run config of the cloud's app, or else this app's with the training settings."""
    if spec.app:
        return dict(spec.app.run_config)
    run_config: dict[str, Value] = dict(app.defaults or {})
    for key, value in spec.training.settings.items() if spec.training else ():
        if key in COUNTS and isinstance(value, float) and value.is_integer():
            run_config[key] = int(value)
        elif value != UNSET:
            run_config[key] = value
    return run_config
