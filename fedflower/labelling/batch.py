"""A batch of images to label, as ``to-label.csv`` and ``to-label.html``."""

import base64
import contextlib
import csv
import hashlib
import io
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from fedflower.core import files
from fedflower.core.files import as_text
from fedflower.data.dataset import Dataset, Images, Indices, PixelRange
from fedflower.data.files import walk
from fedflower.data.files.batches import cell_of
from fedflower.data.files.images import ImageReader
from fedflower.data.files.label_cells import MAX_NAME
from fedflower.data.files.label_table import Options, Spec, Table
from fedflower.errors import InputError, plain
from fedflower.labelling.template import PAGE, SCRIPT

TABLE_FILE, PAGE_FILE = "to-label.csv", "to-label.html"
BATCHES = "batches"  # a folder with a copy of every batch, so that none is lost or repeated
COLUMNS = ("file", "label", "guess", "client")
LONGEST_SIDE = 768


class Proposal(NamedTuple):
    """An image to label. ``file`` is its cell in the table, and ``picture`` is a JPEG or a PNG."""

    file: str
    guess: str
    client: str
    picture: bytes


def cells_of(dataset: Dataset, rows: Indices, root: Path) -> list[str]:
    """Return how a table names these training images. A named set's go by their row."""
    if dataset.train.paths is None:
        return [f"train/{row}" for row in rows]
    paths = (
        x.relative_to(root) if x.is_relative_to(root) else x for x in dataset.train.paths[rows]
    )
    return [cell_of("/".join(map(walk.as_text, path.parts))) for path in paths]


def proposals_of(
    dataset: Dataset, rows: Indices, guesses: Indices, root: Path, client: str
) -> Iterator[Proposal]:
    """Yield the proposals of these training images. A guess below 0 is none."""
    chosen = dataset.train.take(rows)
    for k, cell in enumerate(cells_of(dataset, rows, root)):
        path = None if chosen.paths is None else chosen.paths[k]
        picture = picture_of(path, chosen.images[k : k + 1][0], dataset.pixel_range)
        yield Proposal(
            cell, dataset.classes[guesses[k]] if guesses[k] >= 0 else "", client, picture
        )


def recorded(
    folder: Path, proposals: Sequence[Proposal], classes: Sequence[str]
) -> dict[str, bytes]:
    """Add a batch to the folder's record, and return the content of its two files by name."""
    contents = {TABLE_FILE: table_of(proposals), PAGE_FILE: page_of(proposals, classes)}
    files.make_folder(record := folder / BATCHES)
    numbers = [int(path.stem) for path in record.iterdir() if path.stem.isdecimal()]
    for name, content in contents.items() if proposals else ():
        files.replace(record / f"{max(numbers, default=0) + 1}{Path(name).suffix}", content)
    return contents


def proposed_before(labels: str | None, folder: Path | None) -> set[str]:
    """Return the files of earlier batches: those in a folder's record, and among the labels."""
    specs = [Spec.parse(labels)] if labels else []
    if folder and (folder / BATCHES).is_dir():
        specs.append(Spec("", sorted((folder / BATCHES).glob("*.csv")), Options()))
    tables = (Table(path, spec, []) for spec in specs for path in spec.paths)
    return {row.file for table in tables if table.is_batch for row in table.rows()}


def picture_of(path: Path | None, pixels: Images, pixel_range: PixelRange | None) -> bytes:
    """Return the whole image from its file, or else the ``pixels`` that the model sees."""
    reader = ImageReader()
    with contextlib.suppress(InputError):  # a row of an array, or a file that has gone
        if path:
            channels, height, width = reader.probe(path).shape
            scale = min(1, LONGEST_SIDE / max(height, width))
            shape = channels, max(1, round(height * scale)), max(1, round(width * scale))
            pixels = reader.read(path, shape, "stretch", pixel_range).pixels
    image = Image.fromarray(pixels.transpose(1, 2, 0) if len(pixels) == 3 else pixels[0])
    image.save(file := io.BytesIO(), "PNG" if max(image.size) <= 128 else "JPEG", quality=85)
    return file.getvalue()


def table_of(proposals: Sequence[Proposal]) -> bytes:
    """Return the table, with no label filled in."""
    text = io.StringIO()
    rows = ((each.file, "", as_text(each.guess), as_text(each.client)) for each in proposals)
    csv.writer(text).writerows([COLUMNS, *rows])
    # Without a byte-order mark, Excel takes UTF-8 for Windows-1252.
    return text.getvalue().encode("ascii" if text.getvalue().isascii() else "utf-8-sig")


def page_of(proposals: Sequence[Proposal], classes: Sequence[str]) -> bytes:
    """Return the page. Names reach it only as JSON, and its policy runs no script but ours."""
    images = [
        {
            "file": each.file,
            "guess": plain(each.guess),
            "client": plain(each.client),
            "picture": _data_url(each.picture),
        }
        for each in proposals
    ]
    # The browser keeps the work under this key, so another batch never shows it.
    key = hashlib.sha256(json.dumps([(x["file"], x["picture"]) for x in images]).encode())
    batch = {
        "key": key.hexdigest()[:16],
        "columns": COLUMNS,
        "longestName": MAX_NAME,
        "classes": list(map(plain, classes)),
        "images": images,
    }
    digest = base64.b64encode(hashlib.sha256(SCRIPT.encode()).digest()).decode()
    data = json.dumps(batch).replace("<", r"\u003c")
    return PAGE.substitute(digest=digest, batch=data, script=SCRIPT).encode()


def _data_url(picture: bytes) -> str:
    kind = "png" if picture.startswith(b"\x89PNG") else "jpeg"
    return f"data:image/{kind};base64,{base64.b64encode(picture).decode()}"
