import dataclasses

import numpy as np
import pytest
import torch

from fedflower.faults.optimal_statistics import forge
from fedflower.methods.gaussian_mixture import GaussianMixture
from tests.methods.features import Federation, site


def sites(count=3, **options):
    rng = np.random.default_rng(0)
    return [site(rng, **options) for _ in range(count)]


def federation(members, **options):
    return Federation(GaussianMixture(), members, **options)


@pytest.mark.parametrize("count", [1, 2, 3, 8])
def test_honest_sites_are_no_suspects_and_their_images_help(count):
    run = federation(sites(count, images=300))
    alone = run.accuracy()
    assert run.run().accuracy() > alone + 0.02
    assert run.suspects == {}


def test_a_class_that_one_site_holds_is_kept():
    rng = np.random.default_rng(0)
    run = federation([*sites(4, classes=[0, 1, 2]), site(rng, classes=[0, 3])]).run()
    assert run.state["counts"][3] > 70
    assert run.accuracy(of=[3]) > 0.85


def test_a_class_that_only_a_site_has_labels_for_is_learnt():
    members = [*sites(2), site(np.random.default_rng(1), labels=[3] * 5)]
    run = federation(members, labels=[0, 1, 2] * 4).run()
    assert run.accuracy(of=[3]) > 0.85
    assert run.suspects == {}


@pytest.mark.parametrize("honest", [0, 2])
def test_swapped_label_folders_are_named_and_cost_nothing_with_or_without_peers(honest):
    data = site(np.random.default_rng(1), images=300, labels=[0, 1] * 10)
    right = federation([data, *sites(honest)]).run()
    run = federation([dataclasses.replace(data, labels=1 - data.labels), *sites(honest)]).run()
    assert run.suspects == {0: "its images with the label a look like b"}
    assert run.accuracy() > right.accuracy() - 0.02


@pytest.mark.parametrize("wrong", [[1, 0, 2, 3], [1, 2, 3, 0]])
@pytest.mark.parametrize("at_server", [4, 0])
def test_a_site_with_many_wrong_labels_does_not_outvote_the_few_right_ones(wrong, at_server):
    data = site(np.random.default_rng(1), images=0, labels=np.arange(120) % 4)
    bad = dataclasses.replace(data, labels=torch.tensor(wrong)[data.labels])
    others = sites(5, labels=[] if at_server else [0, 1, 2, 3] * 3)
    run = federation([bad, *others], labels=[0, 1, 2, 3] * at_server).run()
    assert list(run.suspects) == [0]
    assert run.accuracy() > 0.95


def test_a_site_without_labels_has_no_say_in_the_temperature():
    def attack(sent):
        if "label-losses" in sent[0]:
            sent[0]["label-losses"][1:] = 1e6
        return sent

    attacked, honest = federation(sites()).run(3, attack), federation(sites()).run(3)
    assert attacked.state["temperature"] == honest.state["temperature"]


def test_flipped_pseudo_labels_leave_a_site_out():
    bad, *others = sites()
    run = federation([dataclasses.replace(bad, relabel=torch.arange(4).flip(0)), *others]).run()
    assert list(run.suspects) == [0]
    assert "lie in other classes" in run.suspects[0]
    assert run.accuracy() == pytest.approx(federation(others).run().accuracy(), abs=0.015)


def test_a_claimed_size_counts_as_twice_the_median_at_most():
    run = federation(sites())
    sent = list(map(run.sums_of, run.sites))
    total, suspects = run.checked([{k: 200 * v for k, v in sent[0].items()}, *sent[1:]])
    assert total["images"] == pytest.approx(4 * 120)
    assert suspects == {0: "it claims 200 times the median number of images"}


def test_products_that_no_images_have_are_left_out():
    run = federation(sites(2))
    sent = list(map(run.sums_of, run.sites))
    total, suspects = run.checked([sent[0] | {"products": -sent[0]["products"]}, sent[1]])
    assert list(suspects) == [0]
    assert np.array_equal(total["products"], sent[1]["products"])


def test_the_search_passes_the_checks_and_costs_only_part_of_the_gain():
    run, passed = federation(sites(5)), []

    def attack(sent):
        honest = {name: np.stack([each[name] for each in sent[1:]]) for name in sent[0]}
        model = run.model if run.state else None

        def with_peers(sums):  # only the server has labels, so the declared range of these is 0
            return [{k: v * ("label-" not in k) for k, v in sums.items()}, *sent[1:]]

        sent = with_peers(forge(honest, model, lambda sums: run.checked(with_peers(sums)).total))
        size = "counts" if model else "images"
        passed.append(run.checked(sent).total[size].sum() > honest[size].sum())
        return sent

    alone = run.accuracy()
    assert alone < run.run(4, attack).accuracy() < federation(run.sites[1:]).run(4).accuracy()
    assert all(passed)


@pytest.mark.parametrize("seed", range(12))
def test_no_values_within_the_declared_ranges_spoil_the_head(seed):
    rng, run = np.random.default_rng(seed), federation(sites(3 + seed % 2))

    def attack(sent):
        run.method.context = dataclasses.replace(run.method.context, state=run.state)
        for name, (shape, low, high) in run.method.statistic_ranges(run.head).items():
            values = rng.choice([0, 1e-30, 1, 1e6, 1e20]) * rng.normal(rng.integers(2), 1, shape)
            values = values if rng.random() < 0.4 else sent[0][name]
            sent[0][name] = np.float32(values.clip(low, high))
        return sent

    assert run.run(5, attack).accuracy() > 0.85
