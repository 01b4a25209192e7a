"""An image's side of the split, its copies and its group, and the runs that go on from another."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import fedflower
from fedflower import InputError
from fedflower.cli.main import main
from fedflower.config.resolution import resolve
from fedflower.data.files.reading import Reading
from fedflower.data.files.user_data import load_user_data
from fedflower.deployment.cloud_data import allocate_at_cloud
from fedflower.experiment.allocation import allocate
from fedflower.experiment.evaluation import evaluate
from fedflower.runs.model import SavedModel
from tests.data.samples import noise
from tests.deployment import threads
from tests.helpers import tiny_run

QUICK = {"method": "supervised", "model": "logistic", "clients": 2, "rounds": 1}


def save(path, number, **options):
    """Write an image whose grey level in the corner is its number, at any size."""
    pixels = noise(16, 16, 3, seed=number)
    pixels[:8, :8] = number
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


def write(root, numbers):
    for k in numbers:
        save(f"{root}/{'ab'[k % 2]}/{k}.png", k)
    return Path(root).absolute()


def sides(root, **given):
    """Return the sides on which each image is, by its number."""
    given = {"fraction_validation": 0.25, "clients": 1, "edges": 1} | given
    _, dataset, partition = allocate(resolve({"dataset": Path(root).absolute()} | given))
    trained = np.concatenate([partition.server, *partition.clients])
    parts = {
        "train": dataset.train.take(trained),
        "validation": dataset.train.take(partition.validation),
        "test": dataset.test,
    }
    found = {}
    for side, part in parts.items():
        for image in part.images:
            found.setdefault(int(image[0, 0, 0]), set()).add(side)
    return found


def on(side, found):
    return {number for number, each in found.items() if side in each}


def test_an_images_side_does_not_depend_on_the_other_files():
    everything = sides(write("all", range(120)))
    assert [len(on(side, everything)) for side in ("test", "validation")] == pytest.approx(
        [24, 24], abs=10
    )

    @settings(max_examples=12)
    @given(st.randoms(use_true_random=False), st.integers(0, 99), st.sampled_from([None, 8, 20]))
    def check(random, seed, image_size):
        shutil.rmtree("some", ignore_errors=True)
        rng = np.random.default_rng(random.getrandbits(32))
        chosen = rng.choice(120, rng.integers(40, 80), replace=False).tolist()
        for name, k in enumerate([*chosen, *chosen[:5]]):  # renamed, relabelled, some twice
            save(f"some/{rng.choice([*'xyz'])}/{name}{rng.choice(['.png', '.bmp', '.tif'])}", k)
        Image.new("L", (9, 40), 250).save("some/x/other-size-and-mode.png")
        found = sides("some", seed=seed, image_size=image_size)
        assert {k: found[k] for k in chosen} == {k: everything[k] for k in chosen}

    check()


def test_new_metadata_does_not_move_a_jpeg():
    exif = Image.Exif()
    exif[0x010E] = "keywords"
    for k in range(40):
        save(f"plain/{'ab'[k % 2]}/{k}.jpg", k)
        save(f"tagged/{'ab'[k % 2]}/{k}.jpg", k, exif=exif, comment="x")
    plain, tagged = (load_user_data(Path(name).absolute()) for name in ("plain", "tagged"))
    np.testing.assert_array_equal(plain.test.images[:], tagged.test.images[:])
    assert 2 < len(plain.test) < 16


def test_an_array_is_split_as_its_files_are():
    files = load_user_data(write("d", range(40)))
    x = np.concatenate([files.test.images[:], files.train.images[:]]).transpose(0, 2, 3, 1)
    np.savez("d.npz", x=x, y=np.arange(40) % 2)
    np.testing.assert_array_equal(
        load_user_data(Path("d.npz")).test.images[:], files.test.images[:]
    )


@pytest.mark.parametrize("fraction", [0.01, 0.2, 0.99])
def test_a_tiny_set_trains_every_class_and_client_and_has_a_test_image(fraction):
    for k, folder in enumerate(["site-1/a", "site-1/a", "site-1/b", "site-2/a", "site-3/c"]):
        save(f"d/{folder}/{k}.png", k)
    dataset = load_user_data(Path("d").absolute(), Reading(fraction_test=fraction))
    assert (set(dataset.train.labels), set(dataset.train.owners)) == ({0, 1, 2}, {0, 1, 2})
    assert len(dataset.test) in (1, 2)


def test_a_set_of_copies_has_no_test_split():
    for k in range(8):
        save(f"d/{'ab'[k % 2]}/{k}.png", k % 2)
    dataset = load_user_data(Path("d").absolute())
    assert (len(dataset.train), len(dataset.test)) == (8, 0)
    assert "no test accuracy" in dataset.notes[0]


@pytest.mark.parametrize("method", ["supervised", "alternate"])
def test_a_run_may_train_on_everything(method, capsys):
    root, more = write("d", range(20)), {"report": "yes", "baseline": "auto", "quiet": False}
    if method == "alternate":
        more["num_labels"] = 6
    run = tiny_run(**QUICK | more | {"method": method}, dataset=root, fraction_test=0, out="a")
    assert (run.accuracy, run.summary["status"]) == (None, "completed")
    assert sum(map(len, (v for k, v in np.load("a/partition.npz").items() if k != "edge"))) == 20
    assert fedflower.resume("a", rounds=2, quiet=True).summary["round"] == 2
    with pytest.raises(SystemExit):
        main(["evaluate", "a"])
    assert "Give other data with --dataset" in capsys.readouterr().err


def test_copies_across_the_users_own_splits_are_left_out_of_training():
    write("d/train", range(10)), write("d/val", range(8, 14)), write("d/test", [0, 1, 13, 20])
    save("d/unlabeled/again.bmp", 20)
    found = sides("d", early_stop=3, fraction_validation=0)
    assert [on(side, found) for side in ("train", "validation", "test")] == [
        {2, 3, 4, 5, 6, 7},
        {8, 9, 10, 11, 12},
        {0, 1, 13, 20},
    ]
    write("d/test", range(10))
    with pytest.raises(InputError, match="no training image that is not a copy"):
        sides("d")


def grouped(shots, split=lambda lesion, shot: ""):
    """Write 30 lesions with some shots each. The image 4 * lesion + 3 has no label."""
    rows = ["file,label,lesion,split"]
    for lesion in range(30):
        for shot in range(shots):
            save(f"d/{(k := 4 * lesion + shot)}.png", k)
            rows.append(f"{k}.png,{'ab'[lesion % 2] * (shot < 3)},L{lesion},{split(lesion, shot)}")
    Path("labels.csv").write_text("\n".join(rows))
    by_lesion = {}
    for k, each in sides("d", labels="labels.csv,group=lesion").items():
        by_lesion.setdefault(k // 4, set()).update(each)
    return by_lesion


def test_a_group_stays_on_one_side_as_it_grows():
    first = grouped(1)
    assert {side for each in first.values() for side in each} == {"train", "validation", "test"}
    assert grouped(3) == grouped(4) == first


def test_a_group_across_the_users_own_splits_is_left_out_of_training():
    found = grouped(2, lambda lesion, shot: "test" if lesion < 4 and shot else "train")
    assert [found[lesion] for lesion in range(4)] == [{"test"}] * 4


@pytest.mark.parametrize(
    "first",
    [{}, {"fraction_test": 0.05}, {"fraction_test": 0.5}, {"fraction_validation": 0.1, "seed": 7}],
)
def test_no_descendant_holds_out_what_an_ancestor_trained_on(first):
    root = write("d", range(60))
    january = sides(root, **{"fraction_validation": 0} | first)
    tiny_run(**QUICK | first, dataset=root, out="january")
    tiny_run(**QUICK, dataset=write("other", range(200, 220)), init="january", out="february")
    shutil.rmtree("january")
    march = sides(write("d", range(60, 120)), init="february/model.safetensors", image_size=20)
    assert on("train", january) <= on("train", march)
    assert on("test", january) < on("test", march)
    assert on("validation", january) < on("validation", march)


def test_images_that_were_trained_on_unlabelled_or_in_train_are_never_tested_on():
    write("d", range(20))
    for k in range(20, 60):
        save(f"d/unlabeled/{k}.png", k)
    tiny_run(**QUICK | {"method": "alternate"}, dataset="./d", out="a")
    shutil.rmtree("d/unlabeled")
    assert max(on("test", sides(write("d", range(60))))) >= 20
    assert max(on("test", sides("d", init="a", fraction_validation=0))) < 20
    write("split/train", range(100, 110)), write("split/test", [30, 31, 120, 121])
    assert on("test", sides("split", init="a", fraction_validation=0)) == {120, 121}


def test_a_run_with_init_resumes_and_evaluates_without_its_ancestor(capsys):
    tiny_run(**QUICK, dataset=write("d", range(30)), fraction_test=0.05, out="a")
    run = tiny_run(**QUICK, dataset=write("d", range(30, 60)), init="a", out="b")
    shutil.rmtree("a")
    assert fedflower.resume("b", rounds=2, quiet=True).summary["data"] == run.summary["data"]
    main(["evaluate", "b"])
    assert f"n={run.summary['examples']})" in capsys.readouterr().out


def test_a_named_sets_validation_split_is_the_same_for_every_seed():
    first, second = (allocate(resolve({"fraction-validation": 0.1, "seed": k}))[2] for k in (1, 2))
    np.testing.assert_array_equal(first.validation, second.validation)


def test_under_privacy_the_clients_pixels_set_no_normalisation():
    given = {"dataset": write("d", range(20)), "privacy": "gaussian,clip=1,noise=1,delta=1e-5"}
    _, dataset, _ = allocate(resolve(given | {"method": "supervised"}))
    assert (dataset.mean, dataset.std) == ((0.5,) * 3, (0.25,) * 3)
    _, dataset, partition = allocate(resolve(given | {"num-labels": 4, "method": "fixmatch"}))
    at_server = dataset.train.images[partition.server] / 255
    assert dataset.std == pytest.approx(at_server.std(axis=(0, 2, 3)), abs=1e-4)


def write_sites():
    write("d/site-0", range(40)), write("d/site-1", range(40, 80))
    return Path("d").absolute()


@pytest.mark.parametrize(
    ("has_test_folder", "fraction", "safe"), [(False, 0.2, 0.2), (False, 0, 0), (True, 0.2, 0)]
)
def test_deployed_clients_hold_out_nothing_that_a_simulation_trained_on(
    has_test_folder, fraction, safe
):
    if has_test_folder:
        write("d/test", range(100, 110))
    tiny_run(**QUICK, dataset=write_sites(), fraction_test=fraction, out="a")
    cloud = {"dataset": "none", "init": "a", "classes": "a,b"}
    with pytest.raises(InputError, match=f"the clients would evaluate.*Use {safe};"):
        allocate_at_cloud(resolve(cloud | {"fraction-test": safe + 0.2}))
    allocate_at_cloud(resolve(cloud | {"fraction-test": safe}))
    next_month = sides("d", init="a", clients=2, fraction_validation=0)
    assert bool(on("test", next_month)) == bool(fraction)


@pytest.mark.parametrize("held_out", [0, 0.2])
def test_a_simulation_holds_out_nothing_that_deployed_clients_trained_on(held_out):
    root = write_sites()
    cloud = {"dataset": "none", "classes": "a,b", "fraction_evaluate": float(held_out > 0)}
    files = [{"data": str(root / f"site-{k}")} for k in range(2)]
    threads.deployed([None, None], files, **cloud, method="supervised", rounds=1, out="a")
    allocate_at_cloud(resolve(cloud | {"init": "a", "dataset": root}))  # next month's cloud
    later = {"init": "a", "clients": 2, "fraction_validation": 0}
    with pytest.raises(InputError, match=f"deployed clients trained.*Use {held_out},"):
        sides("d", **later, fraction_test=held_out + 0.2)
    assert bool(on("test", sides("d", **later, fraction_test=held_out))) == bool(held_out)
    write("d/test", [100, 101]), write("d/val", [102, 103])
    with pytest.raises(InputError, match=r"fraction-validation = 0\.25: deployed clients"):
        sides("d", init="a", clients=2)
    found = sides("d", **later, early_stop=2)
    assert (on("test", found), on("validation", found)) == ({100, 101}, {102, 103})


def test_group_names_that_start_again_each_month_are_named_as_the_cause():
    for month, first in (("may", 0), ("june", 100)):
        write(month, range(first, first + 40))
        rows = [f"{'ab'[k % 2]}/{first + k}.png,{'ab'[k % 2]},{k // 2}" for k in range(40)]
        Path(f"{month}.csv").write_text("\n".join(["file,label,burst", *rows]))
    tiny_run(**QUICK, dataset="./may", labels="may.csv,group=burst", out="a")
    june = {"dataset": "./june", "labels": "june.csv,group=burst"}
    [note] = evaluate(SavedModel("a", None, "cpu"), june)["notes"]
    assert "new image(s) whose group has the name" in note
    assert "different names" in allocate(resolve(june | {"init": "a"}))[1].notes[0]
    with pytest.raises(InputError, match="different groups need different names"):
        allocate(resolve(june | {"init": "a", "fraction-validation": 0.2}))


def test_evaluating_on_the_runs_own_folder_keeps_its_table_and_layout():
    write("d/north", range(30)), write("d/south", range(30, 60))
    rows = [f"{p.relative_to('d')},{'xy'[p.parent.name == 'a']}" for p in Path("d").rglob("*.png")]
    Path("d.csv").write_text("\n".join(["file,label", *rows]))
    run = tiny_run(**QUICK, dataset="./d", labels="d.csv", layout="clients", out="a")
    save("d/north/a/new.png", 99)
    saved = SavedModel("a", None, "cpu")
    with pytest.raises(InputError, match="--labels"):
        evaluate(saved, {})
    result = evaluate(saved, {"dataset": "./d"})
    assert (result["accuracy"], result["examples"]) == (run.accuracy, run.summary["examples"])
    assert list(result["clients"]) == ["north", "south"]


def test_a_runs_config_leaves_to_new_data_what_the_old_data_decided():
    tiny_run(dataset=write("d", range(20)), model="logistic", rounds=1, out="a")
    fedflower.resume("a", rounds=2, quiet=True)
    config = Path("a/config.toml")
    before = allocate(resolve({}, config))[0].num_labels
    write("d", range(20, 60))
    after, dataset, _ = allocate(resolve({}, config))
    assert after.num_labels == len(dataset.train) > before
    config.write_text(config.read_text().replace(f"num-labels = {before}", "num-labels = 4"))
    assert allocate(resolve({}, config))[0].num_labels == 4
