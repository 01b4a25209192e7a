"""Image privacy at a client: all that leaves it, with the noise that it adds itself.

The method gives sums that one image moves by no more than a bound. Each gets Gaussian noise, and
the reply holds nothing else that depends on the images. A round *costs* the sum of (bound / noise)²
over its releases, and releases whose costs add up to c are exactly as private as one with noise of
1 / √c bounds (Dong, Roth and Su 2022, arXiv 1905.02383).
"""

import secrets
from collections.abc import Mapping

import numpy as np
from flwr.app import ConfigRecord, Context, MetricRecord, RecordDict

from fedflower.client.epsilon_ledger import EpsilonLedger
from fedflower.client.site_log import log
from fedflower.client.state import ClientState
from fedflower.client.trainer import ClientTrainer, Task
from fedflower.config.privacy import Image, image_privacy_of
from fedflower.core.seeds import stream
from fedflower.errors import RunError
from fedflower.learning.devices import Weights
from fedflower.methods.base import Release, cost_of
from fedflower.methods.hooks import LocalResult, releases_of
from fedflower.runs.figures import shown_epsilon
from fedflower.strategies import messaging, tier

SPENT = "image privacy"  # in a deployed client's state, which lasts for a run


def reply(
    trainer: ClientTrainer, task: Task, kept: ClientState, deployed: Context | None
) -> RecordDict:
    """Return the content of the reply: the model as it came, a weight of 1, and the noisy sums."""
    settings = trainer.experiment.settings
    mechanism = image_privacy_of(settings)
    assert mechanism is not None
    try:
        releases = releases_of(trainer.experiment.method, task.broadcast)
        sums = trainer.train(task, edge_round=1)[1].statistics
    except Exception as error:
        if deployed is None:
            raise
        log.warning(f"cannot make its sums: {error}")  # which may say how many images it has
        raise RunError("it cannot make its sums; only its own log says why") from None
    if deployed:
        _pay(mechanism, cost_of(releases), deployed)
    rng = stream(settings.seed, "image noise", task.server_round, task.client_id)
    noisy = with_noise(sums, releases, rng if mechanism.repeatable == "yes" else None)
    content = RecordDict(
        {
            "metrics": MetricRecord({"num-examples": 1}),
            "arrays": messaging.to_record(task.weights),
            tier.STATISTICS: messaging.to_record({"senders": np.ones(1, np.float32), **noisy}),
        }
    )
    remembered = {"counts": noisy["counts"]} if "counts" in noisy else {}
    kept.keep(LocalResult({}, {}, remembered, None), content)
    return content


def with_noise(
    sums: Weights, releases: Mapping[str, Release], rng: np.random.Generator | None = None
) -> Weights:
    """Return the sums that are released. Without ``rng``, the noise is cryptographic."""
    noisy = {}
    for name, release in releases.items():
        noise = tier.gaussian(sums[name].size, rng.bytes if rng else secrets.token_bytes)
        noisy[name] = (sums[name] + release.noise * noise.reshape(sums[name].shape)).astype("f4")
    return noisy


def _pay(mechanism: Image, cost: float, context: Context) -> None:
    """Count a round before it leaves. A parent that asks again gets no more than it has stated."""
    record = context.state.config_records.get(SPENT, ConfigRecord({"cost": 0.0}))
    before = float(str(record["cost"]))
    if not mechanism.affords(before + cost):
        raise RunError(f"it has spent this run's epsilon of {mechanism.epsilon:g}")
    if ledger := EpsilonLedger.of(context.node_config):
        ledger.spend(cost)
    elif not before:
        log.warning("without --max-epsilon, nothing stops the cloud from asking for more next time")
    context.state[SPENT] = ConfigRecord({"cost": before + cost})
    if mechanism.repeatable == "yes":
        log.warning("the cloud asks for repeatable noise, which it can subtract")
    else:
        spent = shown_epsilon(mechanism.epsilon_of(before + cost))
        log.info(f"Sends sums with noise: epsilon {spent} so far, at delta {mechanism.delta:g}")
