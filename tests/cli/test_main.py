import re
from pathlib import Path

import pytest
import torch

import fedflower
from fedflower.cli.main import main
from fedflower.config.settings import FIELDS
from fedflower.core.class_metrics import shown_accuracy
from tests.helpers import TINY, flags


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--edges 5 --clients 3", ["edges = 5", "at most 3"]),
        ("--clients 8 --edge-rule trimmed-mean,count=2", ["edge-rule = ", "count=2", "count=1"]),
        ("--edge-rule trimmed-mean,count=1 --fraction-train 0.4", ["gets 2", "count=0"]),
        ("--cloud-rule trimmed-mean,count=1", ["cloud-rule = ", "needs 3", "raise edges"]),
        ("--edge-rule trimmed-mean,fraction=0.5", ["edge-rule = ", "below 0.5"]),
        ("--edge-rule trimmed-mean,cuont=1", ["'cuont'", "Did you mean 'count'"]),
        ("--edge-rule trimmed-mean,count=1.5", ["whole number, not '1.5'"]),
        ("--edge-rule trimmed-mean,2", ["key=value", "count, fraction"]),
        ("--edge-rule meadian", ["edge-rule = 'meadian'", "Did you mean 'median'"]),
        ("--num-labels 5000 --clients 8", ["num-labels = 5000", "at most 1339"]),
        ("--num-labels 3", ["num-labels = 3", "at least 10"]),
        ("--num-labels 0", ["num-labels = 0"]),
        ("--clients 5000 --num-labels 48", ["clients = 5000", "at most 1299"]),
        ("--device cuda", ["device = 'cuda'", "cpu or auto"]),
        ("--edge-round 3", ["edge-round = '3'", "Did you mean 'edge-rounds'"]),
        ("--rounds many", ["rounds = 'many'", "integer"]),
        ("--lr nan", ["lr = 'nan'", "finite"]),
        ("--fraction-train 30", ["fraction-train = '30'", "less than or equal to 1"]),
        ("--engine ray", ["engine = 'ray'", "simulation, in-process"]),
        ("--partition skew,r=2", ["partition = 'skew,r=2'", "from 0"]),
        ("--dataset minst", ["dataset = 'minst'", "Did you mean 'mnist'"]),
        ("--model cnn,depth=9", ["model = 'cnn,depth=9'", "16x16"]),
        ("--preset nope", ["preset = 'nope'", "mnist"]),
        ("--local-steps 1 --local-epochs 1", ["local-epochs = '1'", "not both"]),
        ("--config absent.toml", ["config = '/", "absent.toml'", "cannot read"]),
        ("--strategy grouped --cloud-momentum 0.5", ["cloud-momentum = 0.5", "never reset"]),
        ("--strategy grouped --edges 4 --clients-per-round 3", ["edges = 4", "at most 3"]),
        ("--clients-per-round 5", ["clients-per-round = 5", "makes 4"]),
        ("--warmup-rounds 5 --rounds 5", ["warmup-rounds = 5", "fewer"]),
        ("--model resnet18,norm=layer", ["model = ", "filter-response"]),
        ("--diagnostics diversity+snapshot", ["'snapshot'", "Did you mean 'snapshots'"]),
        ("--client-compression sparsify,keep=0", ["client-compression = ", "above 0"]),
        ("--dataset ./absent", ["dataset = ", "no such folder"]),
        ("--model cnn,norm=batch --batch-size 1", ["batch-size = 1", "2 or more"]),
        ("--method alternate,mix=1,Mix=0", ["give Mix once"]),
        ("--privacy gaussian,clip=1,noise=1,delta=1e-5,noise=0.1", ["give noise once"]),
        ("--model timm,name=resnet18,weights=a,weights=b", ["weights", "once"]),
        ("--optimizer torch.optim:RMSprop,eps=1,eps=2", ["give eps once"]),
        ("--edge_rounds", ["--edge_rounds needs a value"]),
        ("--fraction-validation 0.999", ["fraction-validation = 0.999", "lower it"]),
        ("rounds=3", ["'rounds=3'", "--key value"]),
    ],
)
def test_a_wrong_setting_gets_one_message_and_exit_2(arguments, words, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit) as stopped:
        main(["run", *arguments.split()])
    assert stopped.value.code == 2
    shown = capsys.readouterr()
    [message] = shown.err.splitlines()
    assert [word for word in words if word not in message] == []
    assert not shown.out
    assert not Path("runs").exists()


def test_a_typo_before_the_folder_of_a_resume_gets_the_nearest_key(capsys):
    with pytest.raises(SystemExit):
        main(["resume", "--round", "5", "a"])
    assert "Did you mean 'rounds'" in capsys.readouterr().err


def test_a_failed_run_exits_1(capsys):
    with pytest.raises(SystemExit) as stopped:
        main(["run", *flags(**TINY, engine="in-process", lr=1e30, clip_norm=0)])
    assert stopped.value.code == 1
    assert "Error: the server's training diverged" in capsys.readouterr().err


def test_run_and_resume_show_the_topology_the_progress_and_the_result(capsys):
    folder = "[bold]r:smile:"
    main(["run", *flags(**TINY, engine="in-process", out=folder, edge_rule="median")])
    main(["resume", folder, "--rounds", "5"])
    shown, run = capsys.readouterr(), fedflower.Run.load(folder)
    for words in ("edge-0: 3 clients", "round 3/4: accuracy", " left", folder):
        assert words in shown.out
    assert f"Test accuracy {shown_accuracy(run.accuracy, 450)} after 5 rounds" in shown.out
    assert "trims none of 2 updates" in shown.err


def test_help_lists_every_setting(capsys):
    main(["run", "--help"])
    shown = capsys.readouterr().out
    assert [key for key in FIELDS if f"--{key} " not in shown] == ["data-reader"]
    assert re.findall(r"--(\S+) PATH", shown) == ["data-dir", "labels", "init", "out"]
    assert "--pixel-range LOW/HIGH" in shown


@pytest.mark.parametrize(
    "arguments",
    [
        "run --rounds 1 --rounds 2",
        "run --edge_rounds=1 --quiet --Edge-Rounds 2",
        "run --config a.toml --config b.toml",
        "resume a --rounds 1 --rounds=2",
        "partition --out a.npz --out b.npz",
        "sweep a.toml --lr 1 --lr 2",
        "sweep a.toml --jobs 1 --jobs 2",
        "report a --out a.html --out b.html",
        "evaluate a --round 1 --round 2",
        "predict a b --out a.csv --out b.csv",
        "export a --round 1 --round 2",
        "certs a --clients 1 --clients 2",
        "cloud --listen 1 --listen 2",
        "edge --edge-id 1 --edge-id 2",
        "client --data a --data b",
    ],
)
def test_a_flag_with_two_values_is_refused(arguments, capsys):
    with pytest.raises(SystemExit) as stopped:
        main(arguments.split())
    assert stopped.value.code == 2
    assert "it is also given as" in capsys.readouterr().err
    assert list(Path().iterdir()) == []


def test_presets_add_up_and_a_flag_may_repeat_its_value(monkeypatch):
    calls = []
    monkeypatch.setattr("fedflower.api.run", lambda **given: calls.append(given))
    main(["run", "--preset", "photos", "--lr", "1", "--preset=robust+mnist", "--lr=1"])
    assert (calls[0]["preset"], calls[0]["lr"]) == ("photos+robust+mnist", "1")
