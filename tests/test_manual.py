"""The manual's examples run, and its generated parts are up to date."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
from PIL import Image, ImageCms

from fedflower import Run
from fedflower.cli.main import main
from fedflower.config import resolution
from fedflower.sweeps.grid import read_sweep
from tests.data.samples import noise
from tests.helpers import ROOT, commands_in
from tests.labelling.test_runs import fill_in, rows_in, write_pile

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
SHORT = {"rounds": 1, "local-steps": 1, "pretrain-steps": 5, "server-steps": 1}
FILES = "--dataset {0} --labels {0}.csv --layout clients --damaged skip"
TWO_MONTHS = [
    f"partition {FILES.format('may')}",
    f"run --preset photos {FILES.format('may')} --out runs/may",
    "evaluate runs/may",
    "predict runs/may may/north --out north.csv",
    "export runs/may --out model.onnx",
    f"run --init runs/may {FILES.format('june')} --method alternate --augment none"
    " --optimizer adamw --lr 0.003 --early-stop 3 --fraction-validation 0.2 --out runs/june",
]


@pytest.fixture
def _shortened(monkeypatch):
    """Every new run is cut short, below whatever the example sets."""
    brief = SHORT | {"engine": "in-process", "report": "no"}

    def resolve(given, config=None):
        if given.get("preset") == "photos":  # a model that needs no download
            given = given | {"model": "timm,name=test_vit,weights=none", "image_size": 32}
        if str(given.get("privacy")).startswith("image"):  # round 1 is only its survey
            given = given | {"rounds": 2}
        return resolution.resolve(brief | resolution.normalise(given), config)

    monkeypatch.setattr("fedflower.api.resolve", resolve)
    shutil.copytree(ROOT / "examples", "examples")
    for k in range(24):
        Path(f"photos/{'ab'[k % 2]}").mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), k).save(f"photos/{'ab'[k % 2]}/{k}.png")
    Image.new("L", (28, 28)).save("seven.png")


def run_commands(page):
    lines = [line for block in commands_in(page) for line in block.splitlines()]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line[:10] == "fedflower "]
    for command in commands:
        main(command)
    return len(commands)


@pytest.mark.usefixtures("_shortened")
def test_the_readmes_examples_run(capsys):
    assert run_commands("README.md") >= 8
    for block in commands_in("README.md", "python"):
        exec(block, {})
    assert "client_to_edge" in capsys.readouterr().out
    assert Path("runs/a/report.html").exists()


@pytest.mark.usefixtures("_shortened")
@pytest.mark.parametrize("page", ["docs/plug-ins.md", "docs/robustness.md", "docs/privacy.md"])
def test_other_pages_commands_run(page):
    if "privacy" in page:
        pytest.importorskip("dp_accounting", reason="it needs the privacy extra")
        Path("photos/unlabeled").mkdir()
        for k in range(30, 60):
            Image.new("L", (8, 8), k).save(f"photos/unlabeled/{k}.png")
    assert run_commands(page) == len(list(Path("runs").iterdir())) > 0


@pytest.mark.usefixtures("_shortened")
def test_the_examples_of_suggest_give_two_batches():
    for k, site in enumerate(("leeds", "york")):
        write_pile(Path("pile", site, "2026-05-03"), count=12, seed=k)
    blocks = commands_in("docs/suggestions.md")
    first, second = (block.splitlines()[-1].split()[1:] for block in blocks)
    Path("labels").mkdir()
    main(first)
    fill_in(asked := rows_in(Path("runs/first")), Path("labels/1.csv"))
    main(second)
    assert len({row["file"] for row in asked + rows_in(Path("runs/second"))}) == 60
    assert Run.load("runs/second").summary["classes"] == ["crack", "moss", "rust"]


def test_the_sweep_example_has_twelve_cells():
    Path("attack.toml").write_text(commands_in("docs/reports.md", "toml")[0])
    assert len({cell.folder(Path()) for cell in read_sweep(Path("attack.toml"), {})[0]}) == 12


def test_the_table_of_settings_and_flowers_keys_are_up_to_date():
    for path, text in runpy.run_path(str(ROOT / "docs/generate.py"))["generated"]().items():
        assert path.read_text() == text, "run python docs/generate.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_somewhere(page):
    for target, _, anchor in re.findall(r"\]\((?!http)([^)#]*)(#([^)]*))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles], anchor


@pytest.mark.usefixtures("_shortened")
def test_two_months_of_a_spreadsheet_and_an_application_that_agrees_with_predict(capsys):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for month, classes in (("may", ["fox", "deer"]), ("june", ["fox", "deer", "boar"])):
        rows = ["Camera traps;", "File;Label"]
        for k in range(60):
            name = f"{('north', 'south')[k % 2]}/2026-05-0{3 + k // 30}/IMG_{k // 2 + 1:04d}.JPG"
            pixels = noise(240, 320, 3, seed=k) // 3
            pixels[..., (label := k // 2 % len(classes))] += 150
            Path(month, name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(Path(month, name), icc_profile=profile)
            rows += [name.replace("/", "\\") + f";{classes[label]}"] * (k < 42)
        Path(month, "south/cut.jpg").write_bytes(Path(month, name).read_bytes()[:999])
        Path(f"{month}.csv").write_text("\r\n".join(rows), "utf-8-sig")
    for command in TWO_MONTHS:
        main(shlex.split(command))
    assert "New classes: boar" in capsys.readouterr().out
    shutil.copytree("may/north/2026-05-03", "today")
    exec(commands_in("docs/walkthrough.md", "python")[0], found := {})
    [wanted] = Run.load("runs/may").predict("today/IMG_0001.JPG")
    assert found["novelty"] == pytest.approx(wanted.novelty, rel=1e-2)
    assert found["probabilities"].tolist() == pytest.approx(
        [*wanted.probabilities.values()], abs=1e-4
    )
    assert len(Path("north.csv").read_text().splitlines()) == 31
