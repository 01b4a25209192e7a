import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedflower.core import registry
from fedflower.data.dataset import Dataset, Split
from fedflower.data.partition.indices import measured_skew
from fedflower.data.partition.partitioner import Plan, make_partition
from fedflower.data.partition.schemes import PARTITIONS

SPELLINGS = [
    "shards,per-client=1",
    "unequal,least=1",
    "iid",
    "skew,r=0",
    "skew,r=0.4",
    "skew,r=1",
    "dirichlet,alpha=0.001",
    "dirichlet",
]
BALANCED = np.arange(6000) % 10


def partitioned(spec, labels, clients, seed=0):
    rng = np.random.default_rng(seed)
    return registry.build("partition", spec, PARTITIONS, labels, clients, rng)


def class_counts(held, labels=BALANCED):
    return np.array([np.bincount(labels[each], minlength=10) for each in held])


def dataset_of(labels):
    split = Split(np.zeros((len(labels), 1, 1, 1), np.uint8), labels)
    return Dataset(split, split, tuple("0123456789"), (0.0,), (1.0,), mirror=False)


def partition_of(labels=BALANCED, **changes):
    usual = {"clients": 20, "edges": 3, "num_labels": 100, "partition": "skew,r=0.4"}
    return make_partition(dataset_of(labels), Plan(**usual | {"seed": 0} | changes))


@pytest.mark.parametrize("spec", SPELLINGS)
@given(labels=st.lists(st.integers(0, 12), min_size=1, max_size=200), data=st.data())
def test_each_sample_goes_to_one_client_and_each_client_gets_one(spec, labels, data):
    clients, seed = data.draw(st.integers(1, len(labels))), data.draw(st.integers(0, 999))
    held = partitioned(spec, np.array(labels), clients, seed)
    assert len(held) == clients
    assert min(map(len, held)) >= 1
    assert sorted(np.concatenate(held)) == list(range(len(labels)))
    assert all(map(np.array_equal, held, partitioned(spec, np.array(labels), clients, seed)))


def test_skew_by_hand():
    # Two clients share a main class: 0.4 * 600 / 2 = 120 of it, and 0.6 * 600 / 20 = 18 of all.
    counts = class_counts(partitioned("skew,r=0.4", BALANCED, 20))
    np.testing.assert_array_equal(counts, 18 + 120 * np.tile(np.eye(10), (2, 1)))


def test_skew_with_fewer_clients_than_classes():
    counts = class_counts(partitioned("skew,r=1", BALANCED, 4))
    assert [np.flatnonzero(row).tolist() for row in counts] == [
        [0, 4, 8],
        [1, 5, 9],
        [2, 6],
        [3, 7],
    ]


def test_a_smaller_alpha_is_more_uneven():
    def largest_class_share(alpha):
        counts = class_counts(partitioned(f"dirichlet,alpha={alpha}", BALANCED, 20))
        assert counts.sum(axis=1).min() >= 10
        return (counts.max(axis=1) / counts.sum(axis=1)).mean()

    assert largest_class_share(0.05) > 0.6
    assert largest_class_share(100) < 0.15


def test_server_validation_and_clients_split_the_training_data():
    partition = partition_of(num_labels=103, fraction_validation=0.1)
    everything = np.concatenate([partition.server, partition.validation, *partition.clients])
    assert sorted(everything) == list(range(6000))
    assert sorted(np.bincount(BALANCED[partition.server])) == [10] * 7 + [11] * 3
    assert np.bincount(BALANCED[partition.validation]).tolist() == [60] * 10
    assert np.bincount(partition.edge).tolist() == [7, 7, 6]


def test_the_labelled_set_depends_on_the_seed_and_not_on_the_clients():
    server = partition_of().server
    assert np.array_equal(server, partition_of(clients=7, partition="iid").server)
    assert not np.array_equal(server, partition_of(seed=1).server)


def test_test_shares_are_disjoint_and_have_each_clients_class_mix():
    partition, dataset = partition_of(partition="dirichlet,alpha=0.3"), dataset_of(BALANCED)
    shares = partition.evaluation_shares(dataset, seed=0)
    assert sorted(np.concatenate(shares)) == list(range(6000))
    expected = partition.class_counts(dataset) * 600 / 590
    assert np.abs(class_counts(shares) - expected).max() <= 1


def test_shards_by_hand():
    # 40 shards of 150 sorted samples, four to a class.
    counts = class_counts(partitioned("shards", BALANCED, 20))
    assert set(counts.sum(axis=1)) == {300}
    assert set(counts.ravel()) <= {0, 150, 300}


@pytest.mark.parametrize(("clients", "each"), [(50, 1), (10, 3), (7, 2)])
def test_classes_per_client_are_exact_and_disjoint(clients, each):
    held = partitioned(f"classes,per-client={each}", BALANCED, clients)
    assert set(np.count_nonzero(class_counts(held), axis=1)) == {each}
    assert sorted(np.concatenate(held)) == list(range(6000))


def test_unequal_sizes_have_a_floor():
    sizes = list(map(len, partitioned("unequal", BALANCED, 20)))
    assert (sum(sizes), min(sizes) >= 100, max(sizes) > 2 * min(sizes)) == (6000, True, True)


@pytest.mark.parametrize(("clients", "expected"), [(10, 0.4), (100, 0.4 * (1 - 9 / 99))])
def test_the_measured_skew_follows_the_nominal_one(clients, expected):
    labels = np.arange(60_000) % 10
    counts = class_counts(partitioned("skew,r=0.4", labels, clients), labels)
    assert measured_skew(counts) == pytest.approx(expected)


def test_the_skew_measure_by_hand():
    # The three pairs differ by 1, 0.5 and 0.5.
    assert measured_skew(np.array([[4, 0], [0, 2], [3, 3]])) == pytest.approx(2 / 3)
    assert measured_skew(np.array([[4, 0]])) is None


@pytest.mark.parametrize("split", ["iid", "two-classes"])
def test_labels_at_clients(split):
    partition = partition_of(
        clients=10, labels_at="clients", label_partition=split, partition="iid"
    )
    counts = class_counts([np.intersect1d(each, partition.labelled) for each in partition.clients])
    assert len(partition.server) == 0
    assert sorted(np.concatenate(partition.clients)) == list(range(6000))
    assert counts.sum(axis=1).tolist() == [10] * 10
    if split == "two-classes":
        for k, row in enumerate(counts):
            assert np.flatnonzero(row).tolist() == [2 * k % 10, (2 * k + 1) % 10]
