import numpy as np
import pytest

from fedflower import InputError
from tests.data.partition.test_schemes import BALANCED, partition_of


def classes_by_edge(assignment, clients=50, edges=5):
    partition = partition_of(
        clients=clients,
        edges=edges,
        num_labels=0,
        partition="classes,per-client=1",
        edge_assignment=assignment,
    )
    majority = np.array([BALANCED[held[0]] for held in partition.clients])
    return np.array(
        [np.bincount(majority[partition.edge == e], minlength=10) for e in range(edges)]
    )


def test_edge_iid_gives_every_edge_one_client_of_each_class():
    assert (classes_by_edge("edge-iid") == 1).all()


def test_edge_iid_with_unequal_edges():
    assert classes_by_edge("edge-iid,sizes=10/30", 40, 2).tolist() == [[1] * 10, [3] * 10]


def test_edge_non_iid_gives_every_edge_ten_clients_of_five_classes():
    expected = [np.roll([2, 2, 2, 3, 1, 0, 0, 0, 0, 0], 2 * edge) for edge in range(5)]
    np.testing.assert_array_equal(classes_by_edge("edge-non-iid"), expected)


@pytest.mark.parametrize(("clients", "edges"), [(10, 2), (30, 3), (47, 4), (100, 10)])
def test_edge_non_iid_on_other_topologies(clients, edges):
    covered = np.count_nonzero(classes_by_edge("edge-non-iid", clients, edges), axis=1)
    assert 1 <= covered.min() <= covered.max() <= 5


def test_random_and_listed_assignments():
    edge = partition_of(edge_assignment="random,sizes=2/5/13").edge
    assert np.bincount(edge).tolist() == [2, 5, 13]
    assert (np.diff(edge) < 0).any()
    listed = partition_of(clients=4, edge_assignment="listed,edges-of=2/0/1/0").edge
    assert listed.tolist() == [2, 0, 1, 0]


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("blocks,sizes=10/10", "3 numbers"),
        ("listed", "needs the option"),
        ("listed,edges-of=0", "20"),
    ],
)
def test_an_assignment_that_does_not_fit_is_refused(spec, words):
    with pytest.raises(InputError, match=f"edge-assignment = .*{words}"):
        partition_of(edge_assignment=spec)
