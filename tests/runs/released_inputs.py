"""The files that the released runs beside this one were trained on. Never change them."""

import struct
from pathlib import Path

import numpy as np
from PIL import Image

from tests.data.samples import display_p3

ROOT = "/ROOT"  # stands in the stored runs for the folder that holds these files
PLUG_IN = """
import math
from torch import nn

def net(shape, classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), classes))
"""


def pattern(number, top, channels=()):
    """Return pixels that depend on no random generator."""
    cells = np.arange(np.prod((6, 6, *channels))).reshape(6, 6, *channels)
    return (cells * (7 + 2 * number) + 31 * number * number) * 2654435761 % 4093 * top // 4093


def write_inputs(root):
    """Write what today's reader would read otherwise: offsets, profiles, copies and groups."""
    (root / "scans").mkdir()
    rows = ["lesion_id,file,label"]
    for k in range(48):
        values = 32768 + pattern(k % 40, 1000) + 900 * (k % 2)
        Image.fromarray(values.astype("uint16")).save(root / f"scans/{k}.png")
        rows += [f"L{k // 8}-{k % 2},{k}.png,{('calm', 'sore')[k % 2]}"] * (k % 6 != 5)
    (root / "labels.csv").write_text("\n".join(rows))
    for place, folder in enumerate(("photos", "site-0", "site-1")):
        for k in range(20):
            (near := root / folder / ("apple", "pear")[k % 2]).mkdir(parents=True, exist_ok=True)
            pixels = pattern(20 * place + k, 150, (3,))
            pixels[..., k % 2] += 100
            image = Image.fromarray(pixels.astype("uint8"))
            image.save(near / f"{k}.png", icc_profile=display_p3())
    (root / "mine.py").write_text(PLUG_IN)


def relocate(folder, old, new):
    """Replace a path in a run's files. A checkpoint has its settings in a header."""
    for file in (each for each in Path(folder).rglob("*") if each.is_file()):
        content = file.read_bytes()
        if file.suffix == ".safetensors":
            end = 8 + struct.unpack("<Q", content[:8])[0]
            header = content[8:end].replace(old.encode(), new.encode())
            file.write_bytes(struct.pack("<Q", len(header)) + header + content[end:])
        elif file.suffix != ".npz":
            file.write_bytes(content.replace(old.encode(), new.encode()))
