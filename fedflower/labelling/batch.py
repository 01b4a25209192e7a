"""A batch of images to label, as ``to-label.csv`` and ``to-label.html``."""

import base64
import csv
import hashlib
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from fedflower.core.files import as_text
from fedflower.data.dataset import Images, PixelRange
from fedflower.data.files.images import ImageReader
from fedflower.data.files.label_cells import MAX_NAME
from fedflower.errors import InputError, plain
from fedflower.labelling.template import PAGE, SCRIPT

TABLE_FILE, PAGE_FILE = "to-label.csv", "to-label.html"
COLUMNS = ("file", "label", "guess", "client")
LONGEST_SIDE = 768


class Proposal(NamedTuple):
    """An image to label. ``file`` is its cell in the table, and ``picture`` is a JPEG or a PNG."""

    file: str
    guess: str
    client: str
    picture: bytes


def picture_of(path: Path | None, pixels: Images, pixel_range: PixelRange | None) -> bytes:
    """Return the whole image from its file, or else the ``pixels`` that the model sees."""
    reader = ImageReader()
    try:
        if path:
            channels, height, width = reader.probe(path).shape
            scale = min(1, LONGEST_SIDE / max(height, width))
            shape = channels, max(1, round(height * scale)), max(1, round(width * scale))
            pixels = reader.read(path, shape, "stretch", pixel_range).pixels
    except InputError:  # the file has changed since the run read it
        pass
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
