"""Choosing images from sums: what leaves a site, what a batch covers, and what a bad site does."""

import numpy as np
import pytest

from fedflower.labelling import survey
from fedflower.labelling.pool import GROUP, Offer, Order, Pool, Standing, cover, doubt_of, unit

SIZE = 64
CLASSES = unit(np.random.default_rng(0).normal(size=(8, SIZE)))


def site(labels, seed):
    return (
        1 / 8 + CLASSES[labels] + np.random.default_rng(seed).normal(0, 0.06, (len(labels), SIZE))
    )


def pool_of(features, labelled=()):
    return Pool(features, np.isin(np.arange(len(features)), labelled))


def batch(pools, count, standings=None, labelled=CLASSES[:0], seed=0):
    standings = standings or [Standing()] * len(pools)
    sites, rng = survey.LocalSites(pools, standings), np.random.default_rng(seed)
    orders = survey.orders_for(sites, count, labelled, rng)
    return [pools[k].choose(orders[k], standings[k]) for k in range(len(pools))]


@pytest.mark.parametrize("size", [GROUP, 12, 23])
def test_no_combination_of_a_sites_sums_is_one_image(size):
    images = np.eye(SIZE)[:size]  # so a sum's values are the weights that it gives each image
    pool, rng = pool_of(np.concatenate([images, *[images[:1]] * 9])), np.random.default_rng(0)
    asked = [images, *(rng.normal(size=(k, SIZE)) for k in range(1, 30))]
    sums = np.vstack([pool.mean(), *(pool.sums(np.zeros(SIZE), unit(each)) for each in asked)])
    projection = np.linalg.pinv(sums, 1e-3) @ sums
    assert projection.diagonal().max() == pytest.approx(1 / GROUP, abs=1e-3)


def test_a_few_images_and_their_copies_send_nothing():
    pool = pool_of(np.tile(site(np.arange(GROUP - 1), 0), (10, 1)), labelled=[GROUP - 1])
    offer = pool.offer(np.zeros(SIZE), CLASSES, Standing())
    assert (pool.mean(), pool.sums(np.zeros(SIZE), CLASSES), np.any(offer[:3])) == (
        None,
        None,
        False,
    )
    was_proposed = np.arange(10 * (GROUP - 1)) == GROUP
    assert sorted(pool.choose(Order(9), Standing(None, was_proposed))) == [2, 3]


@pytest.mark.parametrize("seed", range(3))
def test_a_first_batch_has_every_class_though_some_are_rare_and_at_one_site(seed):
    labels = [np.repeat([k, k + 1, 4 + k], [100, 100, 10]) for k in range(4)]
    chosen = batch([pool_of(site(y, seed + 9 * k)) for k, y in enumerate(labels)], 12, seed=seed)
    found = np.concatenate([y[rows] for y, rows in zip(labels, chosen, strict=True)])
    assert (len(found), set(found)) == (12, set(range(8)))


def test_a_later_batch_goes_where_no_label_is_at_a_site_or_at_the_server():
    labels = np.repeat(range(4), [100, 100, 100, 15])
    pools = [pool_of(site(labels, k), labelled=[0, 1, 100, 101]) for k in range(3)]
    assert labels[np.concatenate(batch(pools, 1, labelled=site([2, 2], 9)))] == [3]


def test_a_later_batch_prefers_doubtful_images():
    logits = np.c_[np.zeros(300), np.repeat([0.1, 9, -9], 100)]
    features = [site(np.repeat(range(3), 100), k) for k in range(3)]
    pools = list(map(pool_of, features))
    plain, doubting = (batch(pools, 18, [Standing(x)] * 3) for x in (None, doubt_of(logits, False)))
    assert (np.concatenate(doubting) < 100).sum() >= (np.concatenate(plain) < 100).sum() + 3


@pytest.mark.parametrize("count", [1, 40, 70, 500])
def test_the_batch_is_full_while_any_site_has_images(count):
    pools = [pool_of(site(np.arange(size) % 8, size)) for size in (1, 3, 8, 60)]
    assert sum(len(set(rows)) for rows in batch(pools, count)) == min(count, 72)


def test_sites_that_choose_alone_among_like_images_choose_unlike_ones():
    labels = np.arange(160) % 8
    pool = pool_of(site(labels, 0))
    orders = survey.orders_alone(range(12), 10, np.random.default_rng(0))
    chosen = [pool.choose(order, Standing()) for order in orders.values()]
    assert list(map(len, chosen)) == [1] * 10
    assert len(set(np.concatenate(chosen))) == 10
    assert len(set(labels[np.concatenate(chosen)])) >= 6


class Greedy(Pool):
    """Pulls every cluster to one class, calls all others labelled, and claims the best images."""

    def mean(self):
        return -unit(super().mean())

    def sums(self, mean, centres):
        return np.tile(CLASSES[0], (len(centres), 1)) / len(centres) ** 0.5

    def offer(self, mean, centres, standing):
        is_wanted = centres @ CLASSES[0] > 0.5
        return Offer(1e30 * is_wanted, 1.0 * ~is_wanted, np.full(len(centres), 1e30), 2**31)


@pytest.mark.parametrize(("sites", "share"), [(3, 10), (6, 5)])
def test_a_bad_site_gets_a_limited_share_and_the_rest_stays_varied(sites, share):
    labels = np.arange(200) % 8
    pools = [pool_of(site(labels, k)) for k in range(sites - 1)]
    *honest, taken = batch([*pools, Greedy(site(labels, 9), np.zeros(200, bool))], 24)
    assert len(taken) == share
    assert len(set(labels[np.concatenate(honest)])) >= 6


def test_the_lazy_cover_equals_the_plain_greedy_one():
    rng = np.random.default_rng(0)
    points, weights, known = unit(rng.normal(size=(50, 5))), rng.random(50), rng.random(50) / 2
    for best in cover(similarity := points @ points.T, weights, known, 20):
        assert best == (np.maximum(similarity - known, 0) @ weights).argmax()
        known = np.maximum(known, similarity[best])
