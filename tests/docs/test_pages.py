"""The manual's pages: that they are current and short, and name only what exists."""

import ast
import re
import runpy
from pathlib import Path

import pytest

import official_ext

ROOT = Path(__file__).parents[2]
REFERENCE = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))
NO_API = ("benchmarks", "tutorial")
EXAMPLES = sorted(path for path in ROOT.glob("experiments/*/*.py") if path.parent.name not in NO_API)
PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]}
HAND_WRITTEN = {path: text for path, text in PAGES.items() if not text.startswith(REFERENCE["HEADER"])}


def test_the_generated_reference_is_current():
    stale = [path.name for path, text in REFERENCE["render"]().items() if PAGES[path] != text]
    assert not stale, "Run `make docs`."


def test_the_hand_written_pages_have_at_most_30000_words():
    assert sum(len(text.split()) for text in HAND_WRITTEN.values()) <= 30_000


def test_no_page_or_message_installs_the_package_from_pypi():
    texts = {**PAGES, **{path: path.read_text() for path in (ROOT / "official_ext").rglob("*.py")}}
    assert [path for path, text in texts.items() if re.search(r"install\W+official-ext", text)] == []


def test_the_readmes_links_and_the_paths_that_pages_and_code_name_exist():
    """MkDocs checks the links within docs/."""
    named = set(re.findall(r"\]\(([^)#]+)", PAGES[ROOT / "README.md"]))
    for text in HAND_WRITTEN.values():
        named.update(re.findall(r"(?<![\w/])(?:experiments|configs|tests|docs|official_ext)/[\w/.]*\w", text))
    for path in (*(ROOT / "official_ext").rglob("*.py"), *(ROOT / "official_ext").rglob("*.yaml")):
        named.update(re.findall(r"\bdocs/[\w/]+\.md", path.read_text()))
    assert len(named) > 20 and {name for name in named if not (ROOT / name).exists()} == set()


def test_the_files_that_the_architecture_names_exist():
    page = PAGES[ROOT / "docs" / "architecture.md"]
    named = set(re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", page))
    missing = {name for name in named if not any((top / name).exists() for top in (ROOT, ROOT / "official_ext"))}
    assert len(named) > 40 and missing == set()


def test_the_errors_have_the_statuses_that_the_page_gives():
    rows = re.findall(r"^\| (\d) \|.*\|(.*)\|$", PAGES[ROOT / "docs/reference/configuration.md"], re.MULTILINE)
    statuses = {name: int(status) for status, cell in rows for name in re.findall(r"`(\w+)`", cell)}
    assert len(statuses) == 5
    for name, status in statuses.items():
        error = getattr(official_ext, name)
        assert issubclass(error, official_ext.ReportedError) and error.exit_status == status


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.parent.name)
def test_an_example_uses_the_public_api_alone(path):
    nodes, public = list(ast.walk(ast.parse(path.read_text()))), REFERENCE["public_names"]()
    modules, used = {}, set()
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("official_ext"):
            for alias in node.names:
                if f"{node.module}.{alias.name}" in public:
                    modules[alias.asname or alias.name] = f"{node.module}.{alias.name}"
                else:
                    used.add((node.module, alias.name))
    for node in nodes:
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in modules:
            used.add((modules[node.value.id], node.attr))
    assert used and [pair for pair in used if pair[1] not in public.get(pair[0], ())] == []
