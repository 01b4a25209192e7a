"""The folder of ``client --out``: a site's model and tables, which each run replaces.

The model's file describes itself in its metadata, so that one rename replaces the weights, the
classes and the preprocessing together. A table that the user has edited is never touched.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import safetensors.numpy

from fedflower.config.resolution import OF_A_MODEL
from fedflower.config.settings import Settings
from fedflower.core import files
from fedflower.errors import RunError, setting_error
from fedflower.runs.checkpoints import Arrays, model_checksum
from fedflower.runs.contents import CONFIG, MODEL, SITE_KEY, site_summary
from fedflower.runs.migrate import FORMAT
from fedflower.runs.weights import CHECKSUM

PREDICTIONS = "predictions.csv"


class SiteFolder:
    """Making one checks that the folder can be used, and that it holds nobody else's model."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            files.make_folder(path)
        except OSError as error:
            advice = f"cannot make this folder ({error.strerror}); choose another."
            raise setting_error("out", str(path), advice) from None
        if (path / CONFIG).exists() or ((path / MODEL).exists() and not site_summary(path)):
            advice = f"it holds a run, or a {MODEL} that no client wrote. Choose another folder."
            raise setting_error("out", str(path), advice)

    @contextlib.contextmanager
    def held(self) -> Iterator[Path]:
        """Keep any other client from using the folder, and delete what a killed one left."""
        with files.locked(self.path, wait=False):
            files.remove_partials(self.path)
            yield self.path

    def replace(
        self, model: Mapping[str, bytes | None], tables: Mapping[str, bytes]
    ) -> dict[str, Path]:
        """Write everything under temporary names, then rename it all. Return the tables' paths.

        A file of the ``model`` that has no content is deleted.
        """
        try:
            with contextlib.ExitStack() as renames:
                paths = {name: files.free_name(self.path / name) for name in tables}
                contents = {self.path / name: each for name, each in model.items() if each}
                for name, path in paths.items():
                    contents[files.checksum_file(path)] = files.checksum_of(tables[name])
                    contents[path] = tables[name]
                for path, content in contents.items():
                    file = renames.enter_context(files.writing(path))
                    file.write(content)
                    files.sync(file)
                if paths != {name: files.free_name(self.path / name) for name in tables}:
                    raise _EditedMeanwhileError
            for name in (name for name in model if not model[name]):
                files.remove(self.path / name)
        except _EditedMeanwhileError:
            return self.replace(model, tables)
        except OSError as error:
            raise RunError(f"cannot write to {self.path} ({error.strerror})") from None
        return paths


class _EditedMeanwhileError(Exception):
    """The user saved a table while its replacement was being written."""


def model_file(weights: Arrays, summary: files.Record, settings: Settings) -> bytes:
    """Return a site's ``model.safetensors``. ``summary`` has its round, classes and input."""
    values = settings.as_config()
    about = summary | {
        "format": FORMAT,
        "status": "completed",
        "best_round": None,
        CHECKSUM: model_checksum(weights),
        "settings": {key: values[key] for key in (*OF_A_MODEL, "data-reader")},
    }
    return safetensors.numpy.save(weights, {SITE_KEY: json.dumps(about)})
