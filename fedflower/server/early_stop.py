"""Early stopping. Its state follows from the rounds' metrics, so a resume needs nothing more."""

from collections.abc import Sequence

from fedflower.core.files import Record
from fedflower.errors import setting_error
from fedflower.experiment.components import Experiment
from fedflower.learning.devices import Weights


def best_round(lines: Sequence[Record]) -> int | None:
    """Return the first round with the highest accuracy. A lost one has no model of its own."""
    trained = [line for line in lines if not line["lost"]]
    return max(trained, key=lambda line: line["accuracy"])["round"] if trained else None


class EarlyStop:
    """The best ``round`` so far on the validation split, its ``arrays`` and ``method`` state."""

    def __init__(self, experiment: Experiment, patience: int) -> None:
        if not len(experiment.partition.validation):
            advice = (
                "it watches a validation split, never the test split. Set fraction-validation, "
                "such as 0.1, or give the data a val folder or split."
            )
            raise setting_error("early-stop", patience, advice)
        self._patience, self.has_stopped = patience, False
        self.round: int | None = None
        self.arrays: Weights = {}
        self.method: Weights = {}

    def observe(self, lines: Sequence[Record], arrays: Weights, method: Weights) -> None:
        """See the rounds so far, and the last one's model."""
        self.round = best_round(lines)
        if self.round == lines[-1]["round"]:
            self.arrays, self.method = arrays, method
        self.has_stopped = bool(self.round and lines[-1]["round"] - self.round >= self._patience)
