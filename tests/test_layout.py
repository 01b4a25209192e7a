"""The shape of the source, as far as import-linter cannot hold it."""

import ast
import re
import runpy
import textwrap
import tomllib

import pytest

from tests.helpers import ROOT

SOURCES = [file for name in ("fedflower", "strategies") for file in (ROOT / name).rglob("*.py")]
INTERNALS = [
    file for file in SOURCES if "internals" in file.with_suffix("").relative_to(ROOT).parts
]
PUBLIC = (
    r"flwr\.(app|clientapp|clientapp\.mod|serverapp|serverapp\.strategy)|ray(\.util|\.exceptions)?"
)
ARCHITECTURE = (ROOT / "docs/architecture.md").read_text()


def private_imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for each in node.names:
                module = getattr(node, "module", each.name) or ""
                if re.match(r"(flwr|ray|unittest)\b", module) and not re.fullmatch(PUBLIC, module):
                    yield module, each.name


def test_the_layers_contract_leaves_nothing_out():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"][
        "contracts"
    ]
    [layers] = [each["layers"] for each in contracts if each["type"] == "layers"]
    modules = {".".join(file.relative_to(ROOT).with_suffix("").parts[:2]) for file in SOURCES}
    assert set(" | ".join(layers).split(" | ")) == {m for m in modules if "__init__" not in m}
    assert not any("ignore_imports" in each for each in contracts)


def test_private_parts_of_flower_and_ray_and_module_names_are_used_nowhere_else():
    for file in set(SOURCES) - set(INTERNALS):
        assert list(private_imports(file)) == [], file
        assert not re.search(r"__module__|\.__dict__\[|__ray_", file.read_text()), file


@pytest.mark.parametrize("file", INTERNALS, ids=lambda file: file.stem)
def test_the_architecture_page_lists_each_private_import(file):
    for module, name in private_imports(file):
        assert not module.startswith("unittest")
        assert f"`{name}`" in ARCHITECTURE or f"`{module.rpartition('.')[2]}`" in ARCHITECTURE, name


def test_each_file_that_the_architecture_page_names_exists():
    named = re.findall(r"`([\w/]+(?:\.py|/))`", ARCHITECTURE)
    assert len(named) > 30
    homes = ROOT, ROOT / "fedflower", ROOT / "fedflower/engines"
    assert [name for name in named if not any((home / name).exists() for home in homes)] == []


def test_the_architecture_page_shows_the_tiers_own_loop():
    [shown] = re.findall(r"```python\n(async def run.*?)```", ARCHITECTURE, re.S)
    source = (ROOT / "strategies/tier/tier.py").read_text()
    assert textwrap.indent(shown, "    ") in source


def test_the_architecture_page_follows_an_update_as_a_real_trace_does():
    listed = re.findall(r"^\| \d+ \| `([\w/.]+)` \|", ARCHITECTURE, re.M)
    trace = runpy.run_path(str(ROOT / "benchmarks/update_path.py"))["traced"]()
    traced = [name.removeprefix("fedflower/") for name in trace.files]
    # The hook passes on an iterator of replies, in which the trace cannot see the update.
    assert [name for name in listed if name != "strategies/hooks.py"] == traced
    assert len(listed) <= 12


def test_nothing_walks_the_stack_or_tests_a_name_or_a_methods_identity():
    pattern = r"walk_stack|currentframe|_getframe|inspect\.stack|__func__|__name__ (==|!=|in) "
    for file in SOURCES:
        text = file.read_text().replace('__name__ == "__main__"', "")
        assert not re.search(pattern, text), file
