"""``--stay``: an edge or a client takes part in one run after another."""

import time
from collections.abc import Callable
from typing import NoReturn

from fedflower.engines.grpc.certificates import Credentials, load_credentials
from fedflower.engines.grpc.dialler import RefusedError
from fedflower.engines.grpc.listener import REVOKED
from fedflower.engines.grpc.node import Refusal
from fedflower.engines.grpc.protocol import PARTING_SECONDS
from fedflower.errors import InputError

BETWEEN_RUNS = PARTING_SECONDS  # for so long, a parent may still answer with its goodbye
RETRY_SECONDS = 30.0

TakePart = Callable[[Credentials | None], None]  # in one run, until the parent's goodbye


def stay(
    take_part: TakePart, credentials: Credentials | None, say: Callable[[str], None]
) -> NoReturn:
    """Call ``take_part`` for each run, with the certificate that the node's folder has by then.

    A node that does not fit a run tries again, as its files may be mended or the run may end.
    It stops only if it is revoked, or for a fault of its own before any parent has answered.
    """
    has_met_parent, last_reason = False, None
    while True:
        try:
            take_part(_read_again(credentials))
        except InputError as error:
            has_met_parent |= isinstance(error, Refusal | RefusedError)
            if not has_met_parent or str(error).endswith(REVOKED):
                raise
            if str(error) != last_reason:
                say(f"Warning: sitting out, and trying again every {RETRY_SECONDS:g} s: {error}")
            last_reason = str(error)
        else:
            has_met_parent, last_reason = True, None
            say("The run is over. Waiting for the next one")
        time.sleep(RETRY_SECONDS if last_reason else BETWEEN_RUNS)


def _read_again(credentials: Credentials | None) -> Credentials | None:
    if credentials is None or credentials.folder is None:
        return credentials
    node = credentials.identity
    return load_credentials(credentials.folder, node.role, node.number)
