"""The errors of this package."""

from flwr.serverapp.strategy import Result


class RoundError(RuntimeError):
    """Training cannot go on. When ``start`` raises it, ``result`` has the last good model."""

    result: Result | None = None


class BadReplyError(ValueError):
    """A reply cannot be used. The message says why, and its sender is dropped for the round."""


class TooFewUpdatesError(ValueError):
    """A tier can never get the updates that the argument ``option`` needs."""

    def __init__(self, option: str, value: object, advice: str) -> None:
        super().__init__(option, value, advice)
        self.option, self.value, self.advice = option, value, advice

    def __str__(self) -> str:
        return f"{self.option} = {self.value}: {self.advice}"
