"""Flower refuses to build a ``Message`` in a process that has no identity."""

from flwr.supercore.task_identity import TaskIdentity  # private; a test notices if it moves

SERVER_NODE_ID = 1


def assume_identity(run_id: int) -> None:
    """Let this process address messages, as the server of this run."""
    TaskIdentity.run_id, TaskIdentity.task_id, TaskIdentity.node_id = run_id, 1, SERVER_NODE_ID
