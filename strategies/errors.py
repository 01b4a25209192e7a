"""The errors of this package."""

from flwr.serverapp.strategy import Result


class RoundError(RuntimeError):
    """Training cannot go on. When ``start`` raises it, ``result`` has the last good model."""

    result: Result | None = None


class BadReplyError(ValueError):
    """A reply cannot be used. The message says why, and its sender is dropped for the round."""
