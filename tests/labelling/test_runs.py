"""``suggest`` and ``label-choice`` in whole runs, simulated and deployed."""

import csv
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from flwr.app import ConfigRecord, RecordDict
from PIL import Image

import fedflower
from fedflower import InputError
from fedflower.client import suggestions
from fedflower.client.trainer import ClientTrainer
from fedflower.labelling.pool import Pool
from tests.data.samples import noise
from tests.deployment.threads import deployed
from tests.helpers import model_bytes, tiny_experiment, tiny_run

FROZEN = {"model": "mlp", "trainable": "head", "method": "gaussian-mixture", "server_steps": 0}
FROZEN |= {"pretrain_steps": 0, "edge_rounds": 1, "fraction_train": 1, "rounds": 2}
KINDS = ("rust", "moss", "crack", "dent")


def write_pile(root, kinds=KINDS[:3], count=10, seed=0):
    """Write images whose kind shows only in their pixels and, for the labeller, their name."""
    root.mkdir(parents=True, exist_ok=True)
    for kind in kinds:
        pattern = noise(8, 8, 3, seed=KINDS.index(kind)) // 4 * 3
        for k in range(count):
            grain = noise(8, 8, 3, seed=1000 * seed + 100 * KINDS.index(kind) + k + 9) // 4
            Image.fromarray(pattern + grain).save(root / f"{kind}-{k}.png")
    return root


def rows_in(folder, name="to-label.csv"):
    return list(csv.DictReader((folder / name).read_text().splitlines()))


def kind_of(row):
    return row["file"].rpartition("/")[2].partition("-")[0]


def fill_in(rows, path, skipping=0):
    lines = [
        f"{x['file']},{kind_of(x) * (k >= skipping)},,{x['client']}" for k, x in enumerate(rows)
    ]
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(["file,label,guess,client", *lines]))


def test_a_project_begins_with_a_pile_and_finds_a_new_class(tmp_path):
    pile, labels = write_pile(tmp_path / "pile", count=30), tmp_path / "labels"
    settings = FROZEN | {"dataset": pile, "clients": 3, "fraction_test": 0, "suggest": 9}
    first = tiny_run(**settings)
    asked = rows_in(first.path)
    assert (len(asked), set(map(kind_of, asked))) == (9, set(KINDS[:3]))
    assert {(row["label"], row["guess"]) for row in asked} == {("", "")}
    assert (first.accuracy, first.summary["status"]) == (None, "completed")
    with pytest.raises(InputError, match="no model yet"):
        first.predict(pile)

    fill_in(asked, labels / "1.csv", skipping=1)
    write_pile(pile, ["dent"], count=15)
    second = tiny_run(**settings | {"labels": labels, "suggest": 4})
    more = rows_in(second.path)
    assert "dent" in map(kind_of, more)
    assert all(row["guess"] == kind_of(row) for row in more if kind_of(row) != "dent")

    fill_in(more, second.path / "to-label.csv")  # in a spreadsheet, where it lies
    fedflower.resume(second.path, suggest=1000, quiet=True)
    files = [row["file"] for row in asked + more + rows_in(second.path, "to-label-2.csv")]
    assert sorted(files) == sorted(path.name for path in pile.iterdir())
    assert all(row["label"] for row in rows_in(second.path))


def test_one_class_is_not_enough_to_train_on_but_its_images_are_not_proposed(tmp_path):
    write_pile(tmp_path / "pile", KINDS[1:3])
    write_pile(tmp_path / "pile" / "rust", ["rust"], count=5)
    run = tiny_run(**FROZEN, dataset=tmp_path / "pile", clients=2, suggest=6)
    assert set(map(kind_of, rows_in(run.path))) == {"moss", "crack"}


def test_suggested_labels_are_the_first_batch_of_a_real_run():
    real = tiny_run(**FROZEN, num_labels=0, suggest=20)
    proposed = sorted(int(row["file"].removeprefix("train/")) for row in rows_in(real.path))
    suggested, random = (
        tiny_experiment(**FROZEN, num_labels=20, label_choice=choice, labels_at=holder)
        for choice, holder in (("suggested", "server"), ("random", "clients"))
    )
    assert suggested.partition.server.tolist() == proposed
    assert not np.isin(np.concatenate(suggested.partition.clients), proposed).any()
    kept = Counter(random.dataset.train.labels[random.partition.labelled])
    assert kept.total() == 20
    assert len(set(kept.values())) > 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "more",
    [
        {"method": "labels-only", "pretrain_steps": 5},
        {"method": "self-training", "strategy": "grouped", "cloud_momentum": 0, "server_steps": 2},
        {
            "method": "self-training",
            "server_steps": 2,
            "edge_rule": "median",
            "fraction_train": 0.5,
        },
    ],
)
def test_any_method_on_a_frozen_backbone_proposes_and_its_model_stays(more):
    run = tiny_run(**FROZEN | more, suggest=7)
    assert len(rows_in(run.path)) == 7
    assert model_bytes(run.path) == model_bytes(tiny_run(**FROZEN | more).path)


PRIVATE = {"method": "self-training", "server_steps": 2}
PRIVATE |= {"privacy": "gaussian,clip=1,noise=1,delta=1e-5"}


@pytest.mark.parametrize("protection", [PRIVATE, {"secure_aggregation": "yes"}])
def test_a_protected_site_chooses_alone_and_answers_no_survey(protection, monkeypatch):
    for name in ("mean", "sums", "offer"):
        monkeypatch.delattr(Pool, name)
    run = tiny_run(**FROZEN | protection, suggest=8)
    assert sorted(Counter(row["client"] for row in rows_in(run.path)).values()) == [1] * 4 + [2] * 2
    chooser = suggestions.Chooser(ClientTrainer(tiny_experiment(**FROZEN | protection)), 0, {}, {})
    with pytest.raises(InputError, match="answers no survey"):
        chooser.answer(RecordDict({"config": ConfigRecord({"survey": "mean"})}))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"suggest": 5}, "frozen backbone"),
        ({"label_choice": "suggested"}, "frozen backbone"),
        (FROZEN | {"suggest": 1001}, "less than or equal to 1000"),
        (FROZEN | {"suggest": 5, "method": "supervised"}, "no image without a label"),
    ],
)
def test_what_cannot_work_is_refused_before_the_run(changes, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        tiny_run(**changes, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_site_that_sends_too_much_is_dropped_by_name(monkeypatch, capsys):
    honest = suggestions.Chooser.answer

    def answer(self, content):
        reply = honest(self, content)
        if self._id == 0 and "sums" in reply["statistics"]:
            sums = np.full(reply["statistics"]["sums"].shape, 0.5, np.float32)
            reply["statistics"] = suggestions.messaging.to_record({"sums": sums})
        if self._id == 1:
            reply["metrics"]["need"] = [1.0]
        return reply

    monkeypatch.setattr(suggestions.Chooser, "answer", answer)
    assert len(rows_in(tiny_run(**FROZEN, num_labels=0, suggest=10).path)) == 10
    shown = capsys.readouterr().err
    assert "dropped client-0: its statistics have a norm" in shown
    assert "client-1 sent no usable offer" in shown


@pytest.mark.slow
def test_deployed_sites_get_their_batches_behind_edges_and_no_name_reaches_the_cloud(tmp_path):
    outs = [tmp_path / f"out-{k}" for k in range(4)]
    configs = []
    for k, out in enumerate(outs):
        out.mkdir()
        pile = write_pile(tmp_path / f"site-{k}", KINDS[k % 2 : k % 2 + 2], seed=k)
        configs.append({"data": str(pile), "labels": str(out), "out": str(out)})
    del configs[3]["out"]
    settings = FROZEN | {"dataset": "none", "image_size": 8, "suggest": 9, "fraction_test": 0}
    first = deployed([0, 0, 1, 1], configs, **settings | {"edge_rounds": 2})
    asked = [rows_in(out) for out in outs[:3]]
    assert sum(map(len, asked)) == 9
    assert {kind_of(row) for rows in asked for row in rows} == set(KINDS[:3])
    assert not list(tmp_path.glob("*/model.safetensors"))

    for out, rows in zip(outs, asked, strict=False):
        fill_in(rows, out / "saved.csv", skipping=1)
    second = deployed([0, 0, 1, 1], configs, **settings, classes="rust,moss,crack")
    more = [rows_in(out) for out in outs[:3]]
    assert sum(map(len, more)) == 9
    for out, before, after in zip(outs, asked, more, strict=False):
        assert not {row["file"] for row in before} & {row["file"] for row in after}
        assert all(row["guess"] in KINDS for row in after)
        assert rows_in(out / "batches", "1.csv") == before
    for file in (x for run in (first, second) for x in run.path.rglob("*") if x.is_file()):
        assert b".png" not in file.read_bytes()


def test_a_cloud_that_names_its_classes_asks_for_the_first_labels_too(tmp_path, capsys):
    configs = [{"data": str(write_pile(tmp_path / f"site-{k}")), "out": f"out-{k}"} for k in "ab"]
    settings = FROZEN | {"dataset": "none", "image_size": 8, "classes": "rust,moss", "edges": 1}
    deployed([None, None], configs, **settings, suggest=6)
    assert "no site has a label to learn from" in capsys.readouterr().err
    assert [row["guess"] for k in "ab" for row in rows_in(Path(f"out-{k}"))] == [""] * 6
    assert '"classes": ["rust", "moss"]' in Path("out-a/to-label.html").read_text()
    assert not Path("out-a/model.safetensors").exists()
