from pathlib import Path

import numpy as np
import pytest

import fedflower
from fedflower import InputError
from fedflower.cli.main import main
from tests.helpers import model_bytes, tiny_run, write_mnist


def test_it_shows_who_holds_what_and_trains_nothing(capsys):
    main(["partition", "--clients", "10", "--num-labels", "20", "--partition", "skew,r=1"])
    lines = capsys.readouterr().out.splitlines()
    assert lines[3].split() == ["server", "-", "20", "20", *["2"] * 10]
    party, edge, size, labelled, *counts = lines[-3].split()
    assert (party, edge, labelled, counts) == ("client-9", "1", "0", [*["0"] * 9, size])
    assert lines[-2] == "Measured skew between clients: R = 1.000"
    assert not Path("runs").exists()


def test_a_saved_partition_is_reused_and_outlives_its_file():
    own = {"partition": "dirichlet", "edge_assignment": "random", "num_labels": 30, "clients": 6}
    main(["partition", *(f"--{key}={value}" for key, value in own.items()), "--out", "p.npz"])
    run = tiny_run(partition="p.npz", clients=None, edges=None, rounds=2, lr_schedule="constant")
    Path("p.npz").unlink()
    fedflower.resume(run.path, rounds=4, quiet=True)
    assert model_bytes(run.path) == model_bytes(tiny_run(**own, lr_schedule="constant").path)
    with pytest.raises(InputError, match="clients = 7: the saved partition has 6"):
        tiny_run(partition=run.path, clients=7)
    write_mnist(Path("data"))
    with pytest.raises(InputError, match="made for other data"):
        tiny_run(partition=run.path, dataset="mnist", data_dir="data")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"client-1": [1, 3]}, "a sample twice"),
        ({"client-1": [99_999]}, "beyond this data set"),
        ({"client-1": [2.5]}, "whole numbers"),
        ({"edge": [0, 2]}, "without gaps"),
        ({"edge": [0, 0, 0]}, "no array 'client-2'"),
    ],
)
def test_a_partition_that_does_not_fit_is_refused(change, words):
    np.savez("p.npz", **{"server": [0], "edge": [0, 1], "client-0": [1], "client-1": [2]} | change)
    with pytest.raises(InputError, match=rf"p\.npz .*{words}"):
        fedflower.run(partition="p.npz")
