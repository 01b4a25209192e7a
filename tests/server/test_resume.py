import errno
import json
import os
import shutil
from pathlib import Path

import pytest

import fedflower
from fedflower import InputError, RunError
from fedflower.runs.folder import RunFolder
from tests.helpers import TINY, flags, model_bytes, start, tiny_run, wait_for, write_mnist


def checkpoint(number, folder="a"):
    return Path(folder, "checkpoints", f"round-{number:06d}.safetensors")


def resumed(**changes):
    return fedflower.resume("a", quiet=True, **changes)


def timeless(run):
    return [line | {"seconds": 0} for line in run.metrics]


def test_sigkill_after_two_rounds_and_a_resume_equal_four_straight():
    longer = {"local_steps": 12}
    process = start("run", *flags(**TINY | longer, engine="in-process", out="a"))
    wait_for(checkpoint(2).exists, process)
    process.kill()
    process.communicate()
    assert not checkpoint(4).exists()
    run, straight = resumed(), tiny_run(**longer)
    assert model_bytes("a") == model_bytes(straight.path)
    assert timeless(run) == timeless(straight)


@pytest.mark.parametrize(
    "spoil", [lambda data: data[:-100], lambda data: b"", lambda data: data[:-1] + b"\x55"]
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_it_is_used(spoil, capsys):
    straight, model = tiny_run(out="a"), model_bytes("a")
    checkpoint(4).write_bytes(spoil(checkpoint(4).read_bytes()))
    with Path("a/metrics.jsonl").open("a") as metrics:
        metrics.write('{"round": 5, "accur')
    run = fedflower.resume("a")
    shown = capsys.readouterr()
    assert "round-000004.safetensors is" in shown.err
    assert "resumed after round 3" in shown.out
    assert model_bytes("a") == model
    assert timeless(run) == timeless(straight)


def test_without_a_valid_checkpoint_nothing_is_touched():
    before = tiny_run(out="a")
    for file in Path("a/checkpoints").iterdir():
        file.write_bytes(b"")
    with pytest.raises(InputError, match="no valid checkpoint"):
        resumed()
    shutil.rmtree("a/checkpoints")
    with pytest.raises(InputError, match="no valid checkpoint"):
        resumed()
    assert fedflower.Run.load("a") == before


def test_a_run_killed_before_its_first_checkpoint_starts_again():
    tiny_run(out="b")
    Path("a").mkdir()
    Path("a/config.toml").write_bytes(Path("b/config.toml").read_bytes())
    assert model_bytes(resumed().path) == model_bytes("b")


def test_a_moved_run_resumes_with_more_rounds_and_keeps_its_latest_checkpoints():
    tiny_run(out="elsewhere", rounds=2, lr_schedule="constant").path.rename("a")
    assert len(resumed(rounds=4).metrics) == 4
    assert model_bytes("a") == model_bytes(tiny_run(lr_schedule="constant").path)
    assert sorted(Path("a/checkpoints").iterdir()) == [checkpoint(n) for n in (2, 3, 4)]
    assert resumed().summary["status"] == "completed"


def test_a_resume_refuses_to_become_another_run(tmp_path):
    write_mnist(tmp_path / "data")
    before = tiny_run(out="a", dataset="mnist", data_dir="data", rounds=2)
    with pytest.raises(InputError, match=r"lr = 0\.5: a resume can change only .*rounds"):
        resumed(lr=0.5)
    with pytest.raises(InputError, match="already at round 2"):
        resumed(rounds=1)
    write_mnist(tmp_path / "other", seed=1)
    with pytest.raises(InputError, match="is not the data"):
        resumed(data_dir="other")
    config = Path("a/config.toml")
    config.write_text(config.read_text().replace("clients = 6", "clients = 4"))
    with pytest.raises(InputError, match="clients = 4: the run was trained with 6"):
        resumed()
    config.write_text(
        config.read_text().replace("clients = 4", "clients = 6").replace("skew,r=0.4", "iid")
    )
    with pytest.raises(InputError, match="no longer gives the partition"):
        resumed()
    assert fedflower.Run.load("a") == before


def test_an_existing_folder_is_never_overwritten():
    before = tiny_run(out="a", rounds=1)
    with pytest.raises(InputError, match="fedflower resume"):
        tiny_run(out="a")
    with pytest.raises(InputError, match="not empty"):
        tiny_run(out="a/checkpoints")
    with pytest.raises(InputError, match="cannot make"):
        tiny_run(out="a/config.toml/below")
    with RunFolder.open(before.path), pytest.raises(InputError, match="in use"):
        resumed()
    assert fedflower.Run.load("a") == before


def test_what_is_no_run_of_this_format_is_refused():
    with pytest.raises(InputError, match="not a run folder"):
        resumed()
    tiny_run(out="a", rounds=1)
    Path("a/summary.json").write_text(json.dumps({"format": 3}))
    with pytest.raises(InputError, match="format 3"):
        resumed()


def test_a_full_disk_is_named_and_damages_nothing(monkeypatch):
    fsync = os.fsync

    def full_after_round_two(descriptor):
        if checkpoint(2).exists():
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full_after_round_two)
        with pytest.raises(RunError, match=r"model\.safetensors.*No space left on device"):
            tiny_run(out="a")
    assert model_bytes(resumed().path) == model_bytes(tiny_run().path)
