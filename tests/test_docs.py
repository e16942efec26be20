"""The examples in the docs run, and the generated parts are current."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SKETCHES = {"backends.md"}  # its example needs a driver of the reader's own
NEEDS_MORE = re.compile(r'load\("[\w-]+/|import (torch|scipy|sklearn)')  # a download or an oracle


def examples():
    for page in PAGES:
        blocks = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.S)
        for number, code in enumerate([] if page.name in SKETCHES else blocks, 1):
            marks = [pytest.mark.oracle] if NEEDS_MORE.search(code) else []
            yield pytest.param(code, id=f"{page.name}-{number}", marks=marks)


@pytest.mark.parametrize("code", list(examples()))
def test_example_runs(code, tmp_path, monkeypatch):
    if NEEDS_MORE.search(code):
        pytest.importorskip("transformers")  # the sign that those are wanted
    monkeypatch.chdir(tmp_path)
    Path("example.py").write_text(code, encoding="utf-8")
    runpy.run_path(str(tmp_path / "example.py"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize(
    ("script", "page"),
    [("benchmarks/report.py", "performance.md"), ("scripts/operator_table.py", "operators.md")],
)
def test_generated_tables_are_current(script, page):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    assert runpy.run_path(str(ROOT / script))["with_tables"](text) == text, f"run {script}"
