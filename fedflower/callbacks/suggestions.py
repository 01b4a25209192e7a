"""The callback of ``suggest``. After the last round, it shares out a batch of images to label."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import ConfigRecord
from flwr.serverapp import Grid

from fedflower import strategies
from fedflower.callbacks.terminal import Terminal
from fedflower.client import closing, suggestions
from fedflower.config.settings import Settings
from fedflower.core import files
from fedflower.core.files import Record
from fedflower.core.seeds import stream
from fedflower.errors import first_few, setting_error
from fedflower.labelling import batch, survey
from fedflower.labelling.pool import Floats, Offer, Order
from fedflower.runs.folder import RunFolder
from fedflower.runs.result import Run
from fedflower.runs.settings import saved_settings
from fedflower.server.aggregation import LIMITS, edge_options
from fedflower.server.callback import Callback
from fedflower.server.setup import Server
from fedflower.strategies import RoundError, messaging, tier


class Suggestions(Callback):
    """Deployed clients write their own batches. A simulation's one goes into the run folder."""

    def __init__(self, server: Server, terminal: Terminal) -> None:
        self._server, self._terminal, self._count = server, terminal, server.settings.suggest
        server.trainer.learner.require_features("suggest", self._count)
        experiment, partition = server.experiment, server.experiment.partition
        clients = [k for k, held in enumerate(partition.clients) if len(held)]  # none at a cloud
        if clients and not any(len(experiment.samples_of(k)[0]) for k in clients):
            advice = (
                "the clients have no image without a label. If the folders are no classes, give "
                "--labels with a folder for the tables, which may be empty."
            )
            raise setting_error("suggest", self._count, advice)
        self._result = ""

    def on_run_start(self, run: Run) -> None:
        self._folder, server = run.path, self._server
        knows_classes = bool(server.trainer.has_labels or server.experiment.start)
        has_trained = knows_classes or any(line["aggregations"] for line in run.metrics)
        self._has_learnt = has_trained and not server.experiment.only_proposes
        if server.experiment.only_proposes:
            for note in server.experiment.dataset.notes:
                self._terminal.warn(note)
            self._terminal.say(
                "Fewer than two classes have labels, so nothing is trained. Looking for "
                f"{self._count:,} images to label; the backbone sees each new image once"
            )

    def on_round_end(self, run: Run, metrics: Record) -> None:
        self._has_learnt |= bool(metrics["aggregations"])

    def closing_records(self, grid: Grid) -> closing.Records:
        server, settings, experiment = self._server, self._server.settings, self._server.experiment
        ids = [client.id for client in (server.state.topology or tier.Topology(())).clients]
        config: dict[str, Any] = {suggestions.HAS_LEARNT: self._has_learnt}
        if not (self._has_learnt or experiment.only_proposes):
            self._terminal.warn("no site has a label to learn from, so the run has no usable model")
        if not experiment.deployment:
            config[suggestions.RUN_FOLDER] = str(self._folder)
        is_protected = settings.is_private or settings.has_secure_sums
        orders = None
        if ids and not (is_protected or server.driver.strategy.has_privacy_wrapper()):
            sites = _Federation(server, grid, config)
            held = experiment.dataset.train.take(experiment.partition.server)
            labelled = server.trainer.learner.features(held.images).cpu().numpy()
            orders = survey.orders_for(
                sites, self._count, labelled, stream(settings.seed, "survey")
            )
            for warning in sites.warnings:
                self._terminal.warn(f"in choosing images to label, {warning}")
        self._is_alone = orders is None
        if orders is None:
            # With fewer images than sites, another model gives other sites their turn.
            week = sum(int(x.view(np.uint8).sum()) for x in map(np.ravel, server.result.values()))
            rng = stream(settings.seed, "survey", week if self._has_learnt else 0)
            orders = survey.orders_alone(ids, self._count, rng)
        self._orders = orders
        return suggestions.records_of(orders, config)

    def on_closing_replies(self, replies: closing.Replies) -> None:
        how = ", each site choosing alone" if self._is_alone else ""
        if not self._server.experiment.deployment:
            total, page = self._write(replies)
            self._result = f"{total:,} images to label{how}: {page}"
        else:
            total, shares = _shares(self._orders, replies)
            self._result = (
                f"Asked for {total:,} images to label{how} ({shares}). A site has its own in "
                f"{batch.PAGE_FILE}, in its --out"
            )
        if total < self._count:
            self._terminal.warn(
                f"the batch has only {total:,} of {self._count:,} images: sites have no more to "
                "propose, have no --out, or did not reply"
            )

    def on_run_end(self, run: Run) -> None:
        if self._result:
            self._terminal.say(self._result)

    def _write(self, replies: closing.Replies) -> tuple[int, Path]:
        data, root = self._server.experiment.dataset, Path(self._server.settings.dataset)
        proposals: list[batch.Proposal] = []
        for number, reply in sorted(replies.items()):
            name = data.client_names[number] if data.client_names else f"client-{number}"
            if isinstance(reply, str):
                self._terminal.warn(f"{name} proposed no image: {reply}")
                continue
            chosen = messaging.from_record(reply.array_records[suggestions.CHOSEN])
            proposals += batch.proposals_of(data, chosen["rows"], chosen["guesses"], root, name)
        for name, content in batch.recorded(self._folder, proposals, data.classes).items():
            files.replace(path := files.free_name(self._folder / name), content)
            files.replace(files.checksum_file(path), files.checksum_of(content))
        return len(proposals), path


def owes_batch(settings: Settings, folder: RunFolder, *, deployed: bool) -> bool:
    """Tell whether a run must reach its clients for a batch, even with no round left for them."""
    is_new = (
        not folder.has_begun() or saved_settings(folder.path).get("suggest") != settings.suggest
    )
    is_written = deployed or (folder.path / batch.TABLE_FILE).exists()
    return bool(settings.suggest) and (is_new or not is_written)


def _shares(orders: Mapping[int, Order], replies: closing.Replies) -> tuple[int, str]:
    reached = {k for k, reply in replies.items() if not isinstance(reply, str)}
    counts = {k: order.count for k, order in sorted(orders.items()) if order.count and k in reached}
    return sum(counts.values()), first_few([f"{n} at client-{k}" for k, n in counts.items()], 12)


class _Federation:
    """Asks the survey's questions in rounds whose model and state are thrown away."""

    def __init__(self, server: Server, grid: Grid, config: Mapping[str, Any]) -> None:
        self._server, self._grid, self._config = server, grid, config
        self._topology = topology = server.state.topology or tier.Topology(())
        # A real edge works by the run's options, and the cloud must expect what it then sends.
        options = edge_options(server.settings) if topology.edge_nodes else {}
        self._strategy = strategies.HierarchicalStrategy(
            len(topology.edges), window=server.driver.strategy.window, **options
        )
        self._strategy.limits = LIMITS
        self.warnings: dict[str, None] = {}

    def mean(self) -> Floats | None:
        size = self._server.trainer.learner.feature_size
        ranges = {suggestions.MEAN: tier.Range((size,), -1, 1), "count": tier.Range((1,), 0, 1)}
        declared = tier.Statistics(ranges, math.sqrt(2), "sum")
        sums = self._ask(suggestions.MEAN, {}, declared).statistics
        return sums[suggestions.MEAN] / max(1, sums["count"][0]) if sums else None

    def sums(self, mean: Floats, centres: Floats) -> Floats | None:
        declared = tier.Statistics({suggestions.SUMS: tier.Range(centres.shape, -1, 1)}, 1, "sum")
        report = self._ask(suggestions.SUMS, {"mean": mean, "centres": centres}, declared)
        return report.statistics.get(suggestions.SUMS)

    def offers(self, mean: Floats, centres: Floats) -> dict[int, Offer]:
        arrays = {"mean": mean, "centres": centres, **self._server.novelty}
        report = self._ask(suggestions.OFFER, arrays, None)
        ids, offers = {client.name: client.id for client in self._topology.clients}, {}
        for result in (each for each in report.results if each.party in ids):
            if offer := suggestions.offer_in(result.metrics, len(centres)):
                offers[ids[result.party]] = offer
            else:
                self.warnings[f"{result.party} sent no usable offer"] = None
        return offers

    def _ask(
        self, question: str, arrays: Mapping[str, Floats], declared: tier.Statistics | None
    ) -> tier.RoundReport:
        server, config = self._server, ConfigRecord({**self._config})
        config[suggestions.QUESTION], config[tier.WAIT_FOR_ALL] = question, True
        state = tier.RoundState(server.state.round, server.result, topology=self._topology)
        request = tier.MethodRequest(messaging.to_record(dict(arrays)), declared)
        try:
            _, report = self._strategy.train_round(
                self._grid, state, config, server.settings.deadline, request=request
            )
        except RoundError as error:
            report = tier.RoundReport(notes=[str(error)])
        self.warnings |= dict.fromkeys(report.warnings())
        return report
