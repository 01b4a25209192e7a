import tomllib
from pathlib import Path

import hypothesis
import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

from fedflower import InputError
from fedflower.config.paths import NAMED_SETS
from fedflower.config.resolution import preset_names, read_toml, resolve
from fedflower.config.settings import FIELDS, RECORDED
from fedflower.data.loading import DATASETS
from fedflower.experiment.allocation import allocate
from tests.helpers import ROOT


def saved(content):
    Path("a.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return "a.toml"


def test_later_wins():
    settings = resolve({"preset": "mnist", "edges": "4"}, saved("edges = 3\nrounds = 7"))
    assert (settings.dataset, settings.rounds, settings.edges, settings.seed) == ("mnist", 7, 4, 0)


def test_flowers_run_config_declares_every_key_and_overrides_no_preset():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["flwr"]["app"]["config"]
    assert declared == dict.fromkeys({"preset", *FIELDS} - {*RECORDED}, "")
    assert resolve(declared | {"preset": "mnist"}) == resolve({"preset": "mnist"})


def test_the_demo_and_the_mnist_preset_are_hierarchical_with_few_labels():
    demo, mnist = resolve({}), resolve({"preset": "mnist"})
    assert demo == resolve({"preset": "digits"})
    assert demo.num_labels <= 30
    assert (mnist.num_labels, mnist.clients, mnist.partition) == (100, 20, "skew,r=0.4")
    assert min(demo.edges, demo.edge_rounds, mnist.edges, mnist.edge_rounds) >= 2


@pytest.mark.parametrize("preset", preset_names())
def test_resolved_settings_resolve_to_themselves(preset):
    settings = resolve({"preset": preset})
    assert resolve(settings.as_config()) == settings


def test_supervised_has_no_server_labels_unless_asked():
    assert allocate(resolve({"method": "supervised"}))[0].num_labels == 0
    assert allocate(resolve({"method": "supervised", "num-labels": 50}))[0].num_labels == 50


def test_the_settings_know_every_named_set():
    assert tuple(DATASETS) == NAMED_SETS


def test_steps_and_epochs_replace_each_other():
    assert resolve({"local-epochs": 2}, saved("local-steps = 5")).local_steps is None
    assert resolve({"local-steps": 2}, saved("local-epochs = 5")).local_epochs is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_editors_save_them(encoding, newline):
    text = newline.join(["# café", "Edge_Rounds = 3", "lr = '0.5'", "out = 'übung 1'", ""])
    settings = resolve({}, saved(text.encode(encoding)))
    assert (settings.edge_rounds, settings.lr) == (3, 0.5)
    assert settings.out == str(Path("übung 1").absolute())


@hypothesis.settings(suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture])
@given(st.text(), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_any_text_is_read_as_it_was_written(text, encoding):
    content = tomli_w.dumps({"out": text}).encode(encoding)
    assert read_toml(Path(saved(content)), "config") == {"out": text}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("rounds = 2\ndataset = mnist", r"a\.toml is not TOML.*line 2"),
        ("seed = 1\nlr =\xa00.1", r"line 2.*'lr =\\xa00.1'"),
        ("# nothing", "is empty"),
        ("runds = 2", r"a\.toml: runds = 2.*Did you mean 'rounds'"),
        ("[training]\nrounds = 2", "flat keys"),
        ("rounds = true", "rounds = True"),
        ("rounds = [1, 2]", r"rounds = \[1, 2\]"),
        ("edge-rounds = 2\nedge_rounds = 3", "twice"),
        ("out = 'café'".encode("cp1252"), "is not UTF-8"),
    ],
)
def test_a_wrong_file_says_where(content, words):
    with pytest.raises(InputError, match=words):
        resolve({}, saved(content))


@pytest.mark.parametrize("preset", ["photos+robust", " photos + robust", ["photos", "robust"]])
def test_several_presets_all_hold(preset):
    settings = resolve({"preset": preset})
    assert (settings.trainable, settings.cloud_rule) == ("head", "mean")


def test_of_several_presets_the_later_wins_and_a_files_come_first():
    assert resolve({"preset": "mnist+photos"}).rounds == 8
    assert resolve({"preset": "photos+mnist"}).rounds == 60
    assert resolve({"preset": "mnist+digits"}).dataset == "digits"
    both = resolve({"preset": "photos"}, saved("preset = 'mnist'\nedge-rounds = 5"))
    assert (both.dataset, both.rounds, both.edge_rounds) == ("mnist", 8, 5)
    assert resolve({"preset": "semifl-cifar10+mnist"}).local_epochs is None


def test_a_default_is_never_taken_for_what_the_user_gave():
    settings = resolve({"strategy": "grouped", "attack": "nan", "clients": "4"})
    fitted = settings.with_defaults({"clients": 3, "edges": 3, "server-epochs": 2})
    assert fitted.given == {"strategy": "grouped", "attack": "nan", "clients": 4}
    assert (fitted.clients, fitted.edges, fitted.fraction_attackers) == (4, 3, 0.2)
    assert (fitted.server_steps, fitted.server_epochs) == (None, 2)
    assert fitted.changed({"clients": 5}).given["clients"] == 5


@pytest.mark.parametrize("values", [{"edges": 0}, {"edges": 1}])
def test_settings_stay_valid_whatever_changes_them(values):
    settings = resolve({"attack": "nan", "hostile-edges": 2})
    for change in (settings.changed, settings.with_defaults):
        with pytest.raises(InputError, match="edges = "):
            change(values)
