"""docs/api.md is the public API."""

import ast
import collections
import importlib
import re
from pathlib import Path

import pytest

import official_ext

ROOT = Path(__file__).parents[1]
NO_API = ("benchmarks", "tutorial")
EXAMPLES = sorted(path for path in ROOT.glob("experiments/*/*.py") if path.parent.name not in NO_API)


def listed():
    names = collections.defaultdict(set)
    page = (ROOT / "docs" / "api.md").read_text()
    for module, cell in re.findall(r"^\| `(official_ext[\w.]*)` \| (.*?) \|", page, re.MULTILINE):
        names[module] |= set(re.findall(r"`(\w+)`", cell))
    return dict(names)


def test_the_page_lists_every_all_and_nothing_that_is_missing():
    declared = {}
    for path in (ROOT / "official_ext").rglob("*.py"):
        if re.search(r"^__all__", path.read_text(), re.MULTILINE):
            module = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
            declared[module] = set(importlib.import_module(module).__all__)
    page = listed()
    assert {module: page.get(module) for module in declared} == declared
    for module, names in page.items():
        assert [name for name in names if not hasattr(__import__(module, fromlist=[name]), name)] == []


def test_the_errors_have_the_statuses_that_the_page_gives():
    rows = re.findall(r"^\| `(\w+Error)` \| (\d) \|", (ROOT / "docs" / "api.md").read_text(), re.MULTILINE)
    assert len(rows) == 5
    for name, status in rows:
        error = getattr(official_ext, name)
        assert issubclass(error, official_ext.ReportedError) and error.exit_status == int(status)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.parent.name)
def test_an_example_uses_the_public_api_alone(path):
    nodes, page = list(ast.walk(ast.parse(path.read_text()))), listed()
    modules, used = {}, set()
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("official_ext"):
            for alias in node.names:
                if f"{node.module}.{alias.name}" in page:
                    modules[alias.asname or alias.name] = f"{node.module}.{alias.name}"
                else:
                    used.add((node.module, alias.name))
    for node in nodes:
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in modules:
            used.add((modules[node.value.id], node.attr))
    assert used and [pair for pair in used if pair[1] not in page.get(pair[0], ())] == []
