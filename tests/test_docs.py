"""The Python blocks of each page run, in order and in one namespace, and the generated tables are current."""

import re
import shutil
import sys
import types
from pathlib import Path

import pytest

import stagedflow
from benchmarks import __main__ as benchmark_command
from benchmarks import tables
from benchmarks.timing import Result
from stagedflow import extend

ROOT = Path(__file__).parents[1]
CODE_BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if CODE_BLOCK.search(page.read_text())]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_runs(page, monkeypatch, tmp_path, request):
    module, text = types.ModuleType(f"page_{page.stem}"), page.read_text()
    monkeypatch.setitem(sys.modules, module.__name__, module)  # dataclasses look up their module
    monkeypatch.chdir(tmp_path)
    request.addfinalizer(stagedflow.uninstall)
    for block in CODE_BLOCK.finditer(text):
        lines_before = text.count("\n", 0, block.start(1))
        exec(compile("\n" * lines_before + block[1], str(page), "exec"), vars(module))


def test_reference_lists_every_extension_api_name():
    text = (ROOT / "docs" / "extending.md").read_text()
    modules = [extend, *(value for name in extend.__all__ if isinstance(value := vars(extend)[name], types.ModuleType))]
    assert not [name for module in modules for name in module.__all__ if not re.search(rf"`(\w+\.)?{name}\b", text)]


def test_performance_tables_match_the_records():
    text = tables.PAGE_PATH.read_text()
    assert re.findall(r"<!-- table: (\w+) -->", text) == list(tables.TABLES)
    assert tables.replace_tables(text, tables.read_records(tables.RECORDS_PATH)) == text


@pytest.mark.cpu
@pytest.mark.parametrize("is_correct", [True, False])
def test_write_tables_records_only_correct_results(is_correct, monkeypatch, tmp_path):
    for name in ("RECORDS_PATH", "PAGE_PATH"):
        monkeypatch.setattr(tables, name, Path(shutil.copy(getattr(tables, name), tmp_path)))
    old_lines = tables.PAGE_PATH.read_text().splitlines()
    result = Result(baseline_seconds=1.0, speedup=123.0, first_call_ratio=0.5, extra_bytes=0, is_correct=is_correct)
    monkeypatch.setitem(benchmark_command.BENCHMARKS, "hazards", {"new program": lambda options: result})
    monkeypatch.setattr(sys, "argv", ["benchmarks", "hazards", "--write-tables"])
    assert benchmark_command.main() == (not is_correct)
    changed_lines = [line for line in tables.PAGE_PATH.read_text().splitlines() if line not in old_lines]
    assert len(changed_lines) == is_correct
    assert all("| `hazards` | 1 | **123** | 123 | 123 | 0.5 |" in line for line in changed_lines)
