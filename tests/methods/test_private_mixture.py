"""The premise of image privacy: whatever the server sends, one image moves a sum by its bound."""

import copy
import dataclasses
import math

import numpy as np
import pytest
import torch
from scipy.stats import norm

from fedflower.client.image_privacy import with_noise
from fedflower.config.privacy import Image
from fedflower.methods import build_method, with_image_privacy
from fedflower.methods.base import LocalData, Release, cost_of
from fedflower.methods.hooks import ClientHooks
from fedflower.methods.mixture import survey
from tests.methods.features import SIZE, Federation, site

ROUNDS = 4


def federation(epsilon=8.0, images=400, seed=0):
    deviation, rng = Image(epsilon=epsilon, delta=1e-5).deviation, np.random.default_rng(seed)
    method = with_image_privacy(build_method("gaussian-mixture"), deviation, ROUNDS)
    run = Federation(method, [site(rng, images) for _ in range(4)], seed=seed)

    def noised(sent):
        releases = method.releases(run.state)
        return [with_noise(each, releases, rng) | {"senders": np.ones(1)} for each in sent]

    return run, noised


def awkward_images(rng, usual):
    spike = torch.zeros(SIZE).index_fill(0, torch.tensor(rng.integers(SIZE)), 1)
    finite = [usual, 0 * usual, -usual, 1e30 * usual, usual + 3 * spike, 1e6 * spike]
    return [*finite, usual * math.nan, usual * math.inf]


def spoil(run, rng):
    """Change the message as a server would that wants more than it says."""
    factor = rng.choice([0, 1e-20, -3, 1e20, math.nan])
    name = rng.choice([k for k in run.state if k not in ("counts", "errors")])
    run.state = run.state | {name: run.state[name] * factor}
    with torch.no_grad():
        run.head.weight *= rng.choice([1, 0, -1e20])


@pytest.mark.parametrize("seed", range(10))
def test_one_image_moves_all_rounds_by_no_more_than_the_budget(seed):
    (run, noised), rng = federation(seed=seed), np.random.default_rng(seed)
    data = site(rng, images=[0, 1, 50][seed % 3], labels=[1] * (seed % 2))
    moved, cost = np.zeros((2, 8)), 0.0
    for _ in range(ROUNDS):
        state, head = run.state, {k: v.clone() for k, v in run.head.state_dict().items()}
        if seed > 2:
            spoil(run, rng)
        run.method.load_state_dict({"counts": torch.tensor(rng.normal(0, 10.0**seed, 4))})
        releases, without = run.method.releases(run.state), run.sums_of(data)
        cost += cost_of(releases)
        assert without.keys() == releases.keys()
        for k, image in enumerate(awkward_images(rng, run.test[seed])):
            labels = torch.cat([torch.tensor([k % 4]), data.labels])
            neighbours = [
                dataclasses.replace(data, unlabelled=torch.vstack([image, data.unlabelled])),
                LocalData(data.unlabelled, torch.vstack([image, data.labelled]), labels),
            ]
            for kind, sums in enumerate(map(run.sums_of, neighbours)):
                for name, (bound, noise) in releases.items():
                    distance = np.linalg.norm(sums[name] - without[name])
                    assert distance <= bound * (1 + 1e-9)
                    moved[kind, k] += (distance / noise) ** 2
        run.state = state
        run.head.load_state_dict(head)
        run.run(1, noised)
    assert cost == pytest.approx(Image(epsilon=8, delta=1e-5).budget)
    assert 0.005 * cost < moved.max() <= cost * (1 + 1e-9)


def test_one_image_changes_no_other_class_even_where_rounding_decides_them():
    rng, head = np.random.default_rng(0), torch.nn.Linear(768, 10)
    features = torch.tensor(rng.normal(size=(200, 384))).float().repeat(1, 2)
    pooled = survey.moments(
        survey.sums(features.double(), torch.eye(10).repeat(20, 1).double()), {}
    )
    mixture = survey.in_basis(pooled, torch.eye(768, 8).double(), 0.5, label_weight=1)
    half = torch.tensor(1e20 * rng.normal(size=(10, 384))).float()
    head.weight.data = torch.hstack([half, -half])  # so that each logit is a rounding error
    method = with_image_privacy(build_method("gaussian-mixture"), 1, ROUNDS)
    method.on_train_start(head, dataclasses.replace(mixture, fence=torch.tensor(1e9)).arrays())

    def counts(rows):
        method.objective(head, LocalData(rows, rows[:0], torch.zeros(0)), None, None)
        return method.on_train_end(head)["counts"]

    for size in [*range(1, 20), 192, 193]:
        assert (counts(features[:size]) - counts(features[1:size])).abs().sum() == 1


@pytest.mark.parametrize("name", ["centre", "scale", "novelty.centre", "novelty.rest", "counts"])
def test_a_broadcast_cannot_test_the_number_of_images_by_its_shape(name):
    run, noised = federation()
    run.run(0 if name in run.state else 1, noised)
    shape = (50, *run.state[name].shape) if run.state[name].ndim else (50, 1)
    run.state = run.state | {name: run.state[name].expand(shape)}
    with pytest.raises((ValueError, RuntimeError)):
        run.method.on_train_start(run.head, run.state)


def test_a_method_that_cannot_be_copied_does_not_lose_its_bounds(monkeypatch):
    run, _ = federation()
    monkeypatch.setattr(copy, "deepcopy", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ClientHooks(run.method, run.head, {}, {})


def test_the_class_shares_come_only_from_the_counts_that_were_sent():
    run, noised = federation()
    run.run(1, noised)
    data = site(np.random.default_rng(0), 60, classes=[0, 0, 0, 1])
    alone = [dataclasses.replace(data, unlabelled=image[None]) for image in data.unlabelled]
    counts = []
    for sent in ([0, 0, 0, 0], [-50, 1e4, 0, 0]):
        run.method.load_state_dict({"counts": torch.tensor(sent)})
        counts.append(run.sums_of(data)["counts"])
        assert np.array_equal(counts[-1], sum(run.sums_of(each)["counts"] for each in alone))
    assert counts[1][1] > counts[0][1]


def test_the_noise_has_the_stated_deviation_and_does_not_repeat():
    sums = {"a": np.full((400, 500), 7.0), "withheld": np.ones(1)}
    first, second = (with_noise(sums, {"a": Release(1, 3)}) for _ in range(2))
    assert list(first) == ["a"]
    assert (first["a"].mean(), first["a"].std()) == pytest.approx((7, 3), abs=0.04)
    assert abs(np.corrcoef(first["a"].ravel(), second["a"].ravel())[0, 1]) < 0.015


@pytest.mark.parametrize("epsilon", [0.01, 1, 8, 100])
@pytest.mark.parametrize("delta", [1e-3, 1e-5, 1e-12])
def test_epsilon_is_at_least_the_exact_gaussian_value(epsilon, delta):
    mechanism = Image(epsilon=epsilon, delta=delta)
    mu = math.sqrt(mechanism.budget)  # Balle and Wang 2018, theorem 8

    def exact_delta(at):
        return norm.cdf(mu / 2 - at / mu) - math.exp(at) * norm.cdf(-mu / 2 - at / mu)

    assert 0.99 * delta < exact_delta(epsilon) <= delta
    assert exact_delta(mechanism.epsilon_of(mechanism.budget)) <= delta * (1 + 1e-6)


@pytest.mark.parametrize(("rounds", "name"), [(0, "images"), (1, "counts")])
def test_a_count_far_below_0_is_left_out(rounds, name):
    run, noised = federation()
    sent = noised(list(map(run.run(rounds, noised).sums_of, run.sites)))
    sent[0][name][0] = -1500
    noise = {k: each.noise for k, each in run.method.releases(run.state).items()}
    assert run.checked(sent, noise).total[name][0] > 100


def test_copied_noise_is_not_taken_for_principal_components():
    def components(copies):
        run, noised = federation(epsilon=0.1)
        run.run(1, lambda sent: noised(sent[:1]) * copies + noised(sent[copies:]))
        return run.state["means"].shape[1]

    assert components(3) <= components(1) + 1


def test_little_noise_improves_on_the_labels_and_much_noise_keeps_their_fit():
    (clear, noised), (drowned, drown) = federation(8, images=2000), federation(0.01)
    alone = clear.accuracy()
    assert clear.run(ROUNDS, noised).accuracy() > alone + 0.03
    assert drowned.run(ROUNDS, drown).accuracy() == pytest.approx(alone, abs=0.01)
