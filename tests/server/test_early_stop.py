import json
from pathlib import Path

import numpy as np
import pytest

import fedflower
from fedflower import InputError
from fedflower.cli.main import main
from fedflower.server.early_stop import best_round
from tests.data.samples import write_tree
from tests.helpers import model_bytes, tiny_run

WATCHED = {"fraction_validation": 0.1, "lr_schedule": "constant", "keep_checkpoints": 2}
WATCHED |= {"lr": 0.3, "rounds": 30}


def test_the_best_round_is_the_first_with_the_highest_accuracy_that_was_not_lost():
    lines = [
        {"round": k, "accuracy": a, "lost": a > 0.8} for k, a in enumerate([0.9, 0.5, 0.7, 0.7], 1)
    ]
    assert (best_round(lines), best_round(lines[:1])) == (3, None)


def test_a_run_ends_in_time_and_keeps_its_best_model_through_resumes(capsys):
    run = tiny_run(**WATCHED, early_stop=3)
    accuracies, summary = [line["accuracy"] for line in run.metrics], run.summary
    best = int(np.argmax(accuracies)) + 1
    assert (summary["best_round"], summary["round"], summary["stopped_early"]) == (
        best,
        best + 3,
        True,
    )
    assert (run.accuracy, summary["split"]) == (max(accuracies), "validation")
    until_best = tiny_run(**WATCHED | {"rounds": best})
    assert model_bytes(run.path) == model_bytes(until_best.path)
    capsys.readouterr()
    main(["evaluate", str(run.path), "--test", "--json"])
    tested = json.loads(capsys.readouterr().out)
    assert (tested["round"], tested["accuracy"]) == (best, summary["test"]["accuracy"])

    halted = tiny_run(**WATCHED | {"rounds": best + 2}, early_stop=3)
    (halted.path / "model.safetensors").unlink()
    for _ in range(2):  # the second finds that it has stopped
        again = fedflower.resume(halted.path, rounds=30, quiet=True)
        assert (len(again.metrics), model_bytes(again.path)) == (best + 3, model_bytes(run.path))


def test_it_never_watches_the_test_split():
    with pytest.raises(InputError, match=r"early-stop = 2: .*fraction-validation"):
        tiny_run(early_stop=2, out="a")
    assert not Path("a").exists()


@pytest.mark.parametrize("others", [("train", "test"), ("train",)])
def test_a_val_folder_serves(tmp_path, others):
    root = write_tree(
        tmp_path / "d", *(f"{s}/{c}" for s in others for c in ("apple", "pear")), count=5
    )
    write_tree(root, "val/apple", "val/pear", count=7, seed=1000)
    run = tiny_run(dataset=root, early_stop=1, method="supervised", clients=2)
    with np.load(run.path / "partition.npz") as saved:
        assert len(saved["validation"]) == np.sum(run.summary["confusion"]) == 14
        assert not np.isin(saved["validation"], [*saved["client-0"], *saved["client-1"]]).any()
    assert run.summary["test"]["accuracy"] is not None
