"""The log and the ``Result`` of a strategy's ``start``, in the form that Flower's have."""

from collections.abc import Callable

from flwr.app import ArrayRecord, MetricRecord
from flwr.serverapp.strategy import Result, Strategy

from .messaging import ManagedGrid, to_record
from .report import RoundReport, log
from .rules.bound import Bound
from .state import RoundState

EvaluateFn = Callable[[int, ArrayRecord], MetricRecord | None]


class History:
    """Is told of each round. It calls ``evaluate_fn`` on the first model, and on each later one."""

    def __init__(
        self,
        strategy: Strategy,
        grid: ManagedGrid,
        state: RoundState,
        evaluate_fn: EvaluateFn | None,
    ) -> None:
        log.info("Starting %s strategy:", type(strategy).__name__)
        strategy.summary()
        self.result = Result(arrays=to_record(state.arrays))
        self._grid, self._evaluate_fn, self._round = grid, evaluate_fn, state.round
        self._bound: Bound | None = None
        self._evaluate_centrally()

    def begin_round(self, server_round: int, rounds: int, bound: Bound) -> None:
        """Announce a round, and the tolerance if that has changed."""
        if bound != self._bound:
            if bound.statement:
                log.info("\t%s", bound.statement)
            for warning in bound.warnings:
                log.warning("%s", warning)
        self._round, self._bound = server_round, bound
        log.info("[CLOUD ROUND %d/%d]", server_round, rounds)

    def trained(self, state: RoundState, report: RoundReport) -> None:
        """Keep the round's model, and the metrics of its training."""
        self.result.arrays = to_record(state.arrays)
        self._publish(report)
        self._keep(self.result.train_metrics_clientapp, "Training: Aggregated", report.metrics)

    def evaluated(self, report: RoundReport) -> None:
        """Keep the metrics of the clients' evaluation, and add the server's."""
        self._publish(report)
        self._keep(self.result.evaluate_metrics_clientapp, "Evaluation: Aggregated", report.metrics)
        self._evaluate_centrally()

    def end(self) -> Result:
        """Log the result, and return it."""
        log.info("Final results:\n%s", self.result)
        return self.result

    def _evaluate_centrally(self) -> None:
        metrics = self._evaluate_fn(self._round, self.result.arrays) if self._evaluate_fn else None
        self._keep(self.result.evaluate_metrics_serverapp, "Global evaluation:", metrics)

    def _keep(self, kept: dict[int, MetricRecord], title: str, new: MetricRecord | None) -> None:
        if new is not None:
            log.info("\t%s MetricRecord: %s", title, new)
            kept[self._round] = new

    def _publish(self, report: RoundReport) -> None:
        """Log a round's warnings. A Grid with real edges is also told who replied behind them."""
        report.log_warnings(self._round)
        self._grid.on_report(self._round, report)
