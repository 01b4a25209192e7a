"""Write what follows from the definition of the settings: their table, and Flower's keys.

python docs/generate.py
"""

from pathlib import Path

from fedflower.cli.options import metavar
from fedflower.config.settings import FIELDS, RECORDED

ROOT = Path(__file__).parent.parent
OFFERED = {key: field for key, field in FIELDS.items() if key not in RECORDED}


def table() -> str:
    """Return a row for each setting."""
    rows = ["", "| Key | Default | Meaning |", "|---|---|---|"]
    for key, field in OFFERED.items():
        default = "" if field.default is None else f"`{field.default}`"
        choices = metavar(field.annotation).split("|")
        listed = f" Values: {', '.join(choices)}." if len(choices) > 1 else ""
        rows.append(f"| `{key}` | {default} | {field.description}{listed} |")
    return "\n".join(rows)


def generated() -> dict[Path, str]:
    """Return each file's text, in which all that follows one line is written anew."""
    tails = {
        "docs/settings.md": ("<!-- The rest is written by docs/generate.py. -->", table()),
        "pyproject.toml": ('preset = ""', "\n".join(f'{key} = ""' for key in OFFERED)),
    }
    return {
        ROOT / name: f"{(ROOT / name).read_text().partition(line)[0]}{line}\n{tail}\n"
        for name, (line, tail) in tails.items()
    }


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text)
