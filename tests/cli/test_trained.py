import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from fedflower.cli.main import main
from tests.data.samples import write_tree
from tests.helpers import tiny_run


@pytest.fixture
def fruit(tmp_path):
    root = write_tree(tmp_path / "fruit", "apple", "pear", "[b]plum\t", count=8)
    return str(
        tiny_run(dataset=root, model="cnn,norm=batch", method="supervised", local_steps=8).path
    )


def evaluated(capsys, *arguments):
    capsys.readouterr()
    main(["evaluate", *arguments, "--json"])
    return json.loads(capsys.readouterr().out)


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit) as stopped:
        main(list(arguments))
    assert stopped.value.code == 2
    return capsys.readouterr()


def test_evaluate_repeats_the_runs_metrics_for_any_kept_checkpoint(capsys):
    run = tiny_run(out="a", fraction_evaluate=1, fraction_validation=0.2)
    for arguments, line in (((), run.metrics[3]), (("--round", "2"), run.metrics[1])):
        result = evaluated(capsys, "a", *arguments)
        assert (result["accuracy"], result["loss"]) == (line["accuracy"], line["loss"])
        assert [c["accuracy"] for c in result["classes"].values()] == line["per_class_accuracy"]
        for name, metrics in line["client_evaluation"]["clients"].items():
            assert result["clients"][name]["accuracy"] == pytest.approx(metrics["accuracy"])
    assert "rounds [2, 3, 4]" in refusal(capsys, "evaluate", "a", "--round", "1").err
    main(["evaluate", "a"])
    assert f"accuracy {run.accuracy:.1%} (95% CI" in capsys.readouterr().out


def test_evaluate_matches_other_data_by_class_name(fruit, tmp_path, capsys):
    held_out = evaluated(capsys, fruit)["examples"]
    write_tree(tmp_path / "new", "ann/pear", "bo/pear", "bo/apple", seed=1000)
    result = evaluated(capsys, fruit, "--dataset", "new")
    assert (result["accuracy"], result["examples"]) == (1, 9)
    assert [each["examples"] for each in result["clients"].values()] == [3, 6]
    write_tree(tmp_path / "one", "pear", seed=1000)
    assert evaluated(capsys, fruit, "--dataset", "one")["classes"]["pear"]["accuracy"] == 1
    write_tree(tmp_path / "one", "kiwi")
    assert "no class 'kiwi'" in refusal(capsys, "evaluate", fruit, "--dataset", "one").err
    shutil.copytree("fruit", "copy")  # of the training data, so only its held-out part counts
    assert evaluated(capsys, fruit, "--dataset", "copy")["examples"] == held_out
    Path("fruit/pear/0.png").unlink()
    assert "has changed" in refusal(capsys, "evaluate", fruit).err


def test_predict_needs_only_the_run_and_goes_on_past_a_bad_file(fruit, capsys):
    Path("fruit").rename("moved")
    Image.new("RGBA", (300, 200), (30, 210, 30, 255)).save("a b.PNG")
    Path("bad.jpg").write_text("no image")
    capsys.readouterr()
    shown = refusal(capsys, "predict", fruit, "a b.PNG", "bad.jpg", "moved/[b]plum\t")
    lines = [line.split("\t") for line in shown.out.splitlines()]
    assert lines[0][:2] == ["a b.PNG", "pear"]
    assert [name for _, name, _ in lines[1:]] == ["[b]plum\\t"] * 8
    assert all(1 / 3 < float(confidence) <= 1 for *_, confidence in lines)
    assert "bad.jpg: it is damaged" in shown.err


def test_evaluate_leaves_out_images_that_were_trained_on(fruit, tmp_path, capsys):
    Path("more/pear").mkdir(parents=True)
    Image.new("RGB", (8, 8), (1, 2, 3)).save("more/pear/new.png")
    assert evaluated(capsys, fruit, "--dataset", "more")["also_in_training"] == 0
    held_out = evaluated(capsys, fruit)["classes"]["apple"]["examples"]
    shutil.copytree("fruit/apple", "more/apple")
    shutil.rmtree("fruit")
    result = evaluated(capsys, fruit, "--dataset", "more")
    assert (result["examples"], result["also_in_training"]) == (1 + held_out, 8 - held_out)


def test_predict_says_which_files_of_a_folder_it_left_out(fruit, capsys):
    Path("fruit/pear/phone.cr2").write_text("another format")
    capsys.readouterr()
    main(["predict", fruit, "fruit/pear"])
    shown = capsys.readouterr()
    assert len(shown.out.splitlines()) == 8
    assert "left out 1 file(s) of no known image type, such as fruit/pear/phone.cr2" in shown.err


def test_predict_on_a_folder_without_images_lists_the_endings_that_count(fruit, capsys):
    Path("phone").mkdir()
    Path("phone/a.cr2").write_bytes(b"x")
    shown = refusal(capsys, "predict", fruit, "phone").err
    assert "phone holds no image" in shown
    assert ".png" in shown
