"""Finding and importing what a plug-in's name points to: ``FILE.py:NAME`` or ``MODULE:NAME``."""

import hashlib
import importlib
import importlib.util
import os
import re
import sys
from pathlib import Path
from types import ModuleType

from fedflower.core.specs import name_of, steps_of

NAME = re.compile(r"(?P<where>.+\.py|[^\W\d]\w*(\.\w+)*):(?P<what>[^\W\d][\w.]*)")
ALWAYS_INSTALLED = ("fedflower", "flwr")


def is_plugin(spec: str) -> bool:
    """Tell whether a component is named by an import path."""
    return NAME.fullmatch(name_of(spec)) is not None


def pinned(spec: str) -> str:
    """Return a spec that means the same in any directory, as workers and a resume need."""
    if not any(map(is_plugin, steps := steps_of(spec))):
        return spec
    return "+".join(map(_pinned, steps))


def import_module(where: str) -> ModuleType:
    """Import a module by its dotted name, or a file together with any package that it is in."""
    if not where.endswith(".py"):
        return importlib.import_module(where)
    file = Path(where).resolve(strict=True)
    top = file.parent if file.name == "__init__.py" else file
    while (top.parent / "__init__.py").is_file() and top.parent != top:
        top = top.parent
    if str(top.parent) not in sys.path:
        sys.path.append(str(top.parent))  # for its neighbours; last, so that it shadows nothing
    importlib.invalidate_caches()
    name, origin = top.stem, top / "__init__.py" if top.is_dir() else top
    if top == file and re.search(rb"^from \.", file.read_bytes(), re.M):
        return _in_bare_package(file)
    if not (name.isidentifier() and _origin(name) == origin):  # such as the user's `strategies`
        name = _alias(origin)
        if name not in sys.modules:
            _execute(name, origin)
    inside = file.with_suffix("").relative_to(top.parent).parts[1:]
    return importlib.import_module(".".join([name, *(p for p in inside if p != "__init__")]))


def _alias(path: Path) -> str:
    return f"plugin_{hashlib.sha256(os.fsencode(path)).hexdigest()[:12]}"


def _in_bare_package(file: Path) -> ModuleType:
    """Import a file that has relative imports, from a folder without ``__init__.py``."""
    name = _alias(file.parent)
    sys.modules.setdefault(name, ModuleType(name)).__path__ = [str(file.parent)]
    return importlib.import_module(f"{name}.{file.stem}")


def _execute(name: str, file: Path) -> None:
    spec = importlib.util.spec_from_file_location(name, file)
    if spec is None or spec.loader is None:
        raise ImportError(f"{file} is no Python file")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise


def _pinned(step: str) -> str:
    if not (match := NAME.fullmatch(name_of(step))):
        return step
    where = match["where"]
    if where.endswith(".py"):
        file: Path | None = Path(os.path.expanduser(where)).absolute()  # noqa: PTH111
    else:
        file = _local_file(where.split("."))
    return step.strip().replace(where, str(file), 1) if file else step


def _local_file(names: list[str]) -> Path | None:
    """Return a module's file, if it is found only thanks to where or how Python was started."""
    if names[0] in ALWAYS_INSTALLED:
        return None
    for root in ("", sys.path[0], *os.environ.get("PYTHONPATH", "").split(os.pathsep)):
        path = Path(root, *names).absolute()
        for file in (path / "__init__.py", path.with_suffix(".py")):
            if file.is_file() and "site-packages" not in file.parts:
                return file
    return None


def _origin(name: str) -> Path | None:
    try:
        spec = importlib.util.find_spec(name)
    except ValueError:  # a module that was made by hand
        return None
    return Path(spec.origin).resolve() if spec and spec.origin else None
