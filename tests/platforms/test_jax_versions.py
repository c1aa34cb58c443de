"""An unsupported or unknown JAX gives one clear error, at import."""

import ast
import inspect
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from stagedflow._compat import version

ROOT = Path(__file__).parents[2]

FUTURE_JAX_SCRIPT = """
import jax
from jax._src.interpreters import partial_eval
jax.__version__, jax.__version_info__ = "0.99.0", (0, 99, 0)
del partial_eval.lower_jaxpr2
import stagedflow
"""


@pytest.mark.parametrize(
    "release", ["0.9.2", "0.10.1", "0.10.2", "0.11.0", "0.11.1", "0.11.2", "0.12.0", "0.12.0.1", "0.12.1", "0.12.2"]
)
def test_import_accepts_the_releases_that_pip_accepts(monkeypatch, release):
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (requirement,) = (candidate for candidate in map(Requirement, dependencies) if candidate.name == "jax")
    monkeypatch.setattr(version, "JAX", tuple(map(int, release.split(".")))[:3])
    is_accepted = True
    try:
        with version.check_jax_compatibility():
            pass
    except ImportError as error:
        is_accepted = False
        assert "Upgrade JAX" in str(error)
    assert is_accepted == (release in requirement.specifier)


@pytest.mark.parametrize(
    ("release", "message"), [((0, 12, 99), "supports JAX 0.10.2 to .*missing_name"), ((0, 11, 2), "^cannot")]
)
def test_only_an_untested_jax_is_reported_as_incompatible(monkeypatch, release, message):
    monkeypatch.setattr(version, "JAX", release)
    with pytest.raises(ImportError, match=message), version.check_jax_compatibility():
        from jax import missing_name  # noqa: F401


def test_missing_private_function_fails_at_import():
    result = subprocess.run([sys.executable, "-c", FUTURE_JAX_SCRIPT], cwd=ROOT, capture_output=True, text=True)
    last_line = result.stderr.splitlines()[-1]
    assert last_line.startswith("ImportError: stagedflow supports JAX") and "lower_jaxpr2" in last_line


def test_private_names_are_imported_and_not_their_modules():
    """An attribute of a private module would be found missing only when it is first used."""
    imported = [
        (node.module, alias.name)
        for path in (ROOT / "stagedflow/_compat").glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("jax") and "._" in node.module
        for alias in node.names
    ]
    is_module = lambda parent, name: inspect.ismodule(getattr(sys.modules.get(parent), name, None))
    assert len(imported) > 40 and not [pair for pair in imported if is_module(*pair)]
