"""What the cloud records, and says once, of nodes that it refuses and of labels that go unused."""

import shlex
from collections.abc import Callable, Mapping

from fedflower.core.specs import as_list
from fedflower.deployment.discovery import Unavailable
from fedflower.errors import first_few
from fedflower.runs.deployment import UNNAMED, Registration
from fedflower.runs.status import AWAY, IDLE, Status

CLASSES_SHOWN = 10


class Notices:
    """Keeps each client's entry in the status. A refusal stays there until its node takes part."""

    def __init__(self, status: Status, say: Callable[[str], None]) -> None:
        self._status, self._say = status, say
        self._other_classes: dict[str, tuple[str, ...]] = {}

    def update(
        self, found: Mapping[int, Registration], others: Mapping[str, Unavailable], *, begun: bool
    ) -> None:
        """Take in who is ready, and who is not."""
        status, ready = self._status, {f"client-{k}": client for k, client in found.items()}
        for name, node in status.nodes.items():
            if name.startswith("client") and name not in ready and node.state != "revoked":
                node.state = "unfit" if node.refused else AWAY
        for name, why in others.items():
            if name in ready:
                continue
            node = status.node(name)
            node.state = why.state
            # While nodes are starting, each edge's first client is alone for a moment.
            if why.reason not in ("", node.refused) and (begun or why.state != "alone"):
                node.refused = why.reason
                status.failed(name, status.round, why.reason)
                self._say(f"Warning: {name} cannot take part: {why.reason}")
        for name, client in ready.items():
            node = status.node(name)
            node.state, node.refused = IDLE, None
            node.edge = None if client.edge is None else f"edge-{client.edge}"
            if client.other_classes and client.other_classes != self._other_classes.get(name):
                self._say(f"Warning: {name} {_without(client.other_classes)}")
            self._other_classes[name] = client.other_classes


def _without(classes: tuple[str, ...]) -> str:
    if classes == UNNAMED:
        return "takes part without its labels of classes that the run lacks; its log names them"
    shown = first_few(list(map(repr, classes)), CLASSES_SHOWN)
    return (
        f"takes part without its labels of {shown}, which the run lacks. If they are new "
        f"classes, give the next run's --classes these too: {shlex.quote(as_list(classes))}"
    )
