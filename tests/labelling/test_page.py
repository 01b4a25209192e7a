"""The page in a real browser, and the table that it saves, read back as labels."""

import csv
import io
import shutil

import numpy as np
import pytest
from PIL import Image

from fedflower.data.files.batches import cell_of
from fedflower.data.files.folders import list_folder
from fedflower.data.files.reading import Reading
from fedflower.labelling.batch import Proposal, page_of, picture_of, table_of
from tests.data.samples import noise

FILES = [
    "=1+1.png",
    " space first.png",
    "space first.png",
    'a,b;c "d".png',
    "<img src=x onerror=window.hacked=1>.png",
    "north/</script><!--.png",
    "back\\slash.png",
    "line\nbreak\x1b[31m.png",
    "Föhre 木 🦊.png",
    "UP.png",
    "up.png",
    "'=quoted.png",
    "$batch ${script}.png",
]
CLASSES = ["rust", "</script><script>window.hacked=1</script>", "=SUM(A1)", "two  spaces", "x" * 90]
TYPED = ['crack, "deep"', "None", "fox?", "a;b", "-1", "NA", "__proto__", "צבי 🦌", "@home", "0.83"]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


def batch_in(root, names, guesses=("",)):
    proposals = []
    for k, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(noise(12, 16, 3, seed=k)).save(root / name)
        picture = picture_of(root / name, noise(3, 8, 8), None)
        proposals.append(Proposal(cell_of(name), guesses[k % len(guesses)], "client-3", picture))
    return proposals


def opened(context, path, content):
    path.write_bytes(content)
    page, noticed = context.new_page(), []
    page.on("request", lambda r: r.url.startswith(("data:", "file:")) or noticed.append(r.url))
    page.on("console", lambda message: noticed.append(message.text))
    page.on("pageerror", noticed.append)
    page.goto(path.as_uri())
    return page, noticed


def saved(page, folder):
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(path := folder / download.value.suggested_filename)
    return path


def test_awkward_names_survive_a_reload_and_come_back_as_labels(browser, tmp_path):
    root, names = tmp_path / "pile", FILES + [f"more/{k}.png" for k in range(500 - len(FILES))]
    content = page_of(batch_in(root, names, CLASSES), CLASSES)
    page, noticed = opened(browser.new_context(), tmp_path / "to-label.html", content)
    assert page.evaluate("[...document.images].filter(i => i.naturalWidth == 16).length") == 501
    page.keyboard.press("2")
    page.locator("#classes button:visible").nth(2).click()
    page.keyboard.press("Enter")  # takes the guess, and does not press that button again
    page.click("#accept")
    for name in [*TYPED, " RUST "]:
        page.keyboard.press("+")
        page.keyboard.insert_text(name)
        page.keyboard.press("Enter")
    page.reload()
    for key in ("ArrowRight", "6", "1", "ArrowLeft", "Delete"):
        page.keyboard.press(key)
    page.locator("figure").last.click()
    page.keyboard.press("5")
    expected = [CLASSES[1], CLASSES[2], CLASSES[2], CLASSES[3], *TYPED, "rust", None, TYPED[0]]
    expected += [None] * (499 - len(expected)) + [CLASSES[4]]
    assert page.inner_text("#progress") == "17 of 500 labelled, not saved yet"

    table = saved(page, tmp_path)
    listing = list_folder(root, Reading(labels=str(table), classes=tuple(CLASSES)))
    found = {sample.path: sample.label for sample in listing.samples}
    assert [found[root / name] for name in names] == expected
    assert not any(sample.owner for sample in listing.samples)
    rows = list(csv.reader(table.open(encoding="utf-8-sig")))
    assert not [cell for row in rows for cell in row if cell.startswith(tuple("=+-@"))]
    assert (noticed, page.evaluate("window.hacked")) == ([], None)
    for width in (1280, 380):
        page.set_viewport_size({"width": width, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") == width


@pytest.mark.slow
def test_tabs_share_the_work_and_the_next_batch_begins_empty(browser, tmp_path):
    context, path = browser.new_context(), tmp_path / "to-label.html"
    proposals = batch_in(tmp_path, ["a.png", "b.png", "c.png", "d.png"])
    first, _ = opened(context, path, page_of(proposals[:2], []))
    second, _ = opened(context, path, page_of(proposals[:2], []))
    first.fill("#name", "rsut")
    first.click("text=Add and use")
    second.wait_for_selector("figure.labelled")
    second.locator("figure").first.click()
    second.click("#clear")
    second.click(".remove")
    first.wait_for_selector("#classes > span", state="detached")
    second.fill("#name", "x" * 201)
    second.click("text=Add and use")
    assert "at most 200" in second.inner_text("#problem")
    second.fill("#name", "rust")
    second.click("text=Add and use")
    later, noticed = opened(context, path, page_of(proposals[2:], []))
    assert (later.inner_text("#progress"), noticed) == ("0 of 2 labelled", [])
    assert saved(later, tmp_path) != saved(second, tmp_path)
    empty, noticed = opened(context, path, page_of([], ["rust"]))
    assert ("no image" in empty.inner_text("#progress"), noticed) == (True, [])


def test_a_picture_is_whole_and_upright_or_else_what_the_model_saw(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (2000, 1000)).save(path := tmp_path / "a.jpg", exif=exif)
    assert Image.open(io.BytesIO(picture_of(path, noise(3, 8, 8), None))).size == (384, 768)
    shown = Image.open(io.BytesIO(picture_of(tmp_path / "gone.jpg", noise(1, 8, 8), None)))
    assert np.array_equal(shown, noise(1, 8, 8)[0])


def test_the_table_has_its_four_columns_and_no_formula():
    table = table_of([Proposal(cell_of("=a.png"), "+b", "c", b"")])
    assert table == b"file,label,guess,client\r\n./=a.png,,'+b,c\r\n"
