"""`tools/both_ways.py` reports the tests whose outcome `install()` changes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SUITE = """
import os
import sys

IS_INSTALLED = "stagedflow" in sys.modules


def test_crashes():
    if IS_INSTALLED:
        os._exit(0)


def test_fails():
    assert not IS_INSTALLED, "the reason"


def test_fails_in_both_runs():
    assert False


def test_fails_without_install():
    assert IS_INSTALLED


def test_has_a_kernel():
    if IS_INSTALLED:
        import jax

        jax.jit(jax.vmap(lambda x: jax.lax.while_loop(lambda y: y < 7, lambda y: y * x, x))).lower(jax.numpy.ones(64))
"""


@pytest.mark.any_jax
def test_differences_are_printed_and_the_run_continues_after_a_crash(tmp_path):
    (tmp_path / "test_suite.py").write_text(SUITE)
    command = [sys.executable, ROOT / "tools/both_ways.py", "--rerun-all", "test_suite.py"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "PYTEST_ADDOPTS": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
    assert process.returncode == 1, process.stderr
    assert [line for line in process.stdout.splitlines() if not line.startswith(" ")] == [
        "test_suite.py::test_crashes: passed -> crashed or hung",
        "test_suite.py::test_fails: passed -> failed",
        "test_suite.py::test_fails_without_install: failed -> passed",
        "3 of 5 tests differ. With install(), 2 pass, and 1 of those compiled a kernel.",
    ]
    assert "the reason" in process.stdout
