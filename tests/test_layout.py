"""Imports run one way, as docs/architecture.md draws them."""

import ast
import re
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[1]
BELOW_SWEEP = ("common", "envs", "sweep.arguments", "sweep.messages", "sweep.values")
MAY_IMPORT = {
    "envs": ("envs",),
    "common.py": ("envs",),
    "algos": ("common", "envs", "sweep"),
    "sweep/store": (*BELOW_SWEEP, "sweep.store"),
    "sweep/report": (*BELOW_SWEEP, "sweep.store", "sweep.report"),
    "sweep/card": (*BELOW_SWEEP, "sweep.card"),
    "sweep/train": (*BELOW_SWEEP, "sweep.store", "sweep.card", "sweep.train"),
}


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(("part", "allowed"), MAY_IMPORT.items())
def test_imports_run_one_way(part, allowed):
    files = [*(REPOSITORY / part).rglob("*.py")] or [REPOSITORY / part]
    ours = [
        (file.name, name)
        for file in files
        for name in imports(file)
        if name.partition(".")[0] in ("algos", "common", "envs", "sweep")
    ]
    prefixes = tuple(f"{name}." for name in allowed)
    assert ours and not [pair for pair in ours if not f"{pair[1]}.".startswith(prefixes)]


def test_the_api_page_names_all_of_common():
    import common

    page = (REPOSITORY / "docs" / "api.md").read_text()
    assert not [name for name in common.__all__ if not re.search(rf"\b{name}\b", page)]


def test_every_link_in_the_manual_leads_somewhere():
    for page in (REPOSITORY / "README.md", *REPOSITORY.glob("docs/*.md")):
        for path, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            assert (target := page.parent / path if path else page).exists(), (page.name, path)
            titles = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE) if heading else [""]
            assert heading in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in titles]
