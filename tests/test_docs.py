"""The manual's examples run: each page's Python blocks in order, and each console block with its output."""

import re
import shlex
from pathlib import Path

import pytest

import fgdsl
from fgdsl.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples(page, monkeypatch, capsys, tmp_path):
    (tmp_path / "models").symlink_to(ROOT / "models")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for model in blocks(page, "fg"):
        fgdsl.parse(model)
    namespace = {}
    for code in blocks(page, "python"):
        exec(code, namespace)
    for block in blocks(page, "console"):
        command, *shown = block.splitlines()
        capsys.readouterr()
        assert main(shlex.split(command)[2:]) == 0
        printed = [line.strip() for line in capsys.readouterr().out.splitlines()]
        assert [line for line in shown if line.strip() not in [*printed, "..."]] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
