"""A client's part in ``suggest``: its answers to the survey, and its images to label.

The survey's questions are training messages, so that their sums take the statistics' way through
the edges. Each client's order comes with the closing message.
"""

import math
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, MetricRecord, RecordDict

from fedflower.client import closing
from fedflower.client.site_log import log
from fedflower.client.trainer import ClientTrainer
from fedflower.core.files import absolute
from fedflower.data.dataset import Indices
from fedflower.errors import InputError
from fedflower.labelling import batch
from fedflower.labelling.pool import Floats, Offer, Order, Pool, Standing, doubt_of
from fedflower.learning.devices import Weights
from fedflower.learning.novelty import Novelty
from fedflower.strategies import messaging, tier

QUESTION, MEAN, SUMS, OFFER = "survey", "mean", "sums", "offer"
ORDERS, CENTRES, CHOSEN = "to-label", "to-label-centres", "to-label-chosen"  # records
HAS_LEARNT, RUN_FOLDER = "has-learnt", "run-folder"  # in a question's config, and in the orders

_pools: weakref.WeakKeyDictionary[ClientTrainer, dict[int, tuple[torch.Tensor, Pool]]]
_pools = weakref.WeakKeyDictionary()


class Chooser:
    """One client, with the run's model. ``node_config`` is ``None`` in a simulation."""

    def __init__(
        self,
        trainer: ClientTrainer,
        client_id: int,
        weights: Weights,
        node_config: Mapping[str, Any] | None,
    ) -> None:
        self._trainer, self._id, self._weights, self._node = (
            trainer,
            client_id,
            weights,
            node_config,
        )
        self._settings, self._data = trainer.experiment.settings, trainer.experiment.dataset
        self._rows = trainer.experiment.partition.clients[client_id]
        self._root = absolute((node_config or {}).get("data", self._settings.dataset))
        out = (node_config or {}).get("out")
        self.out = absolute(out) if out else None

    def answer(self, content: RecordDict) -> RecordDict:
        """Return the reply to one question of the survey."""
        if self._settings.is_private or self._settings.has_secure_sums:
            raise InputError("with privacy or secure sums, a client answers no survey.")
        config, (_, pool) = content.config_records["config"], self._pool()
        asked = messaging.from_record(tier.MethodRequest.read(content).broadcast)
        metrics, statistics = MetricRecord({"num-examples": 1}), {}
        if config[QUESTION] == MEAN:
            if (mean := pool.mean()) is not None:
                statistics = {MEAN: mean, "count": np.ones(1, np.float32)}
        elif config[QUESTION] == SUMS:
            if (sums := pool.sums(**asked)) is not None:
                statistics = {SUMS: sums}
        else:
            offer = pool.offer(asked["mean"], asked["centres"], self._standing(config, asked)[0])
            if self._node is not None:
                log.info("Sent sums over groups of 5 images, to find the images worth a label")
                offer = offer if self.out else offer._replace(available=0)
            metrics.update({key: np.asarray(x).tolist() for key, x in offer._asdict().items()})
        reply = RecordDict({"metrics": metrics, "arrays": messaging.to_record(self._weights)})
        reply[tier.STATISTICS] = messaging.to_record(statistics)
        return reply

    def chosen(self, content: RecordDict) -> dict[str, Indices]:
        """Return the training ``rows`` that the closing message asks for, and their ``guesses``."""
        arrays = messaging.from_record(content.array_records[closing.NOVELTY])
        standing, guesses = self._standing(content.config_records[ORDERS], arrays)
        places = self._pool()[1].choose(_order_in(content, self._id), standing)
        return {"rows": self._rows[places], "guesses": guesses[places]}

    def tables(self, content: RecordDict) -> dict[str, bytes]:
        """At a deployed client: return the files of its batch."""
        if not self.out:
            log.warning("the run proposes images to label; to get them, give the client --out")
            return {}
        chosen, name = self.chosen(content), f"client-{self._id}"
        proposals = list(batch.proposals_of(self._data, **chosen, root=self._root, client=name))
        log.info(f"{len(proposals):,} image(s) to label; open {self.out / batch.PAGE_FILE}")
        return batch.recorded(self.out, proposals, [*self._data.classes, *self._data.other_classes])

    def _pool(self) -> tuple[torch.Tensor, Pool]:
        kept = _pools.setdefault(self._trainer, {})
        if self._id not in kept:
            features = self._trainer.learner.features(self._data.train.take(self._rows).images)
            _, labelled = self._trainer.experiment.samples_of(self._id)
            labelled = np.concatenate([labelled, *self._data.other_classes.values()])
            if self._node and "data" in self._node:  # also the labels that the run does not use
                labelled = np.union1d(labelled, np.flatnonzero(self._data.train.labels >= 0))
            pool = Pool(features.cpu().numpy(), np.isin(self._rows, labelled))
            kept[self._id] = features, pool
        return kept[self._id]

    def _standing(self, config: Mapping[str, Any], arrays: Weights) -> tuple[Standing, Indices]:
        """Return the images' standing, and the model's guess for those that fit a class."""
        folder = Path(config[RUN_FOLDER]) if self._node is None else self.out
        before = batch.proposed_before(self._settings.labels, folder)
        cells = batch.cells_of(self._data, self._rows, self._root)
        was_proposed = np.array([cell in before for cell in cells], bool)
        if not config[HAS_LEARNT]:
            return Standing(None, was_proposed), np.full(len(cells), -1)
        self._trainer.learner.load(self._weights)
        features, is_novel = self._pool()[0], np.zeros(len(cells), bool)
        with torch.no_grad():
            logits = self._trainer.learner.evaluation.model(features).cpu().numpy()
            if novelty := Novelty.of(arrays):
                is_novel = novelty(features.cpu()).numpy() > 1
        guesses = np.where(is_novel, -1, logits.argmax(axis=1))
        return Standing(doubt_of(logits, is_novel), was_proposed), guesses


def has_no_model(content: RecordDict) -> bool:
    """Tell whether a closing message ends a run that has learnt nothing, and only proposes."""
    return ORDERS in content and not content.config_records[ORDERS][HAS_LEARNT]


def offer_in(metrics: Mapping[str, Any], clusters: int) -> Offer | None:
    """Return the offer in a client's metrics, which are finite, unless it has another shape."""
    *columns, available = (np.array(metrics.get(key, ()), float) for key in Offer._fields)
    if available.shape or any(column.shape != (clusters,) for column in columns):
        return None
    need, has_label, closeness = columns
    return Offer(need, has_label, closeness, math.floor(available.clip(0, 2**31)))


def records_of(
    orders: Mapping[int, Order], config: Mapping[str, Any]
) -> dict[str, ArrayRecord | ConfigRecord]:
    """Return the closing message's records."""
    arrays: dict[str, Floats] = {}
    for number, order in orders.items():
        if order.mean is not None and order.count:
            arrays |= {MEAN: order.mean, str(number): order.centres}
    each = list(orders.values())
    listed: dict[str, Any] = {
        "counts": [x.count for x in each],
        "turns": [x.turn for x in each],
        "ids": [*orders],
    }
    return {ORDERS: ConfigRecord({**config, **listed}), CENTRES: messaging.to_record(arrays)}


def _order_in(content: RecordDict, client_id: int) -> Order:
    listed: Any = content[ORDERS]
    if client_id not in listed["ids"]:
        return Order(0)
    place, arrays = listed["ids"].index(client_id), content.array_records[CENTRES]
    count, turn = listed["counts"][place], listed["turns"][place]
    if str(client_id) not in arrays:
        return Order(count, turn)
    return Order(count, turn, arrays[MEAN].numpy(), arrays[str(client_id)].numpy())
