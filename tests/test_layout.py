"""What each layer of the package may import."""

import ast
import importlib
import subprocess
import sys
from pathlib import Path

import pytest

import stagedflow

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "stagedflow"
LAYERS = [
    *("_compat", "tree", "_staging", "_cache", "_ir", "_cost", "_compiler", "_passes", "_rules", "_region"),
    *("extend", "_ops", "_programs", "testing", "lax"),
]


def iterate_imports(directory):
    """Yield each file under `directory`, with the parts of each dotted name that it imports."""
    for path in sorted(directory.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{path} has a relative import"
                module = node.module.split(".") if isinstance(node, ast.ImportFrom) else []
                yield from ((path, [*module, *alias.name.split(".")]) for alias in node.names)


def is_public(name):
    module = importlib.import_module(".".join(name[:-1]) or name[0])
    return not any(part.startswith("_") for part in name) and (len(name) == 1 or name[-1] in module.__all__)


def test_only_compat_imports_jax_internals():
    private = {
        path.parent for path, name in iterate_imports(PACKAGE) if name[:2] == ["jax", "_src"] or name[0] == "jaxlib"
    }
    assert private == {PACKAGE / "_compat"}


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_flow_one_way(layer):
    allowed = [[name] for name in LAYERS[: LAYERS.index(layer) + 1]]
    assert not [x for x in iterate_imports(PACKAGE / layer) if x[1][0] == "stagedflow" and x[1][1:2] not in allowed]


def test_every_directory_is_a_layer():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(LAYERS) - {"_region", "lax"}


def test_operations_trace_and_run_functions_through_the_extension_api():
    names = [name for _, name in iterate_imports(PACKAGE / "_ops") if name[0] == "stagedflow"]
    assert all(is_public(name) for name in names if name[1] == "extend")
    names = [name for name in names if name[1:3] != ["_rules", "recurrence"]]  # an associative scan has its own rules
    used = {name[-1] for name in names if name[1] != "extend"} | {name[1] for name in names}
    assert not used & {"_cache", "_rules", "bind_region", *stagedflow.extend.__all__}


def test_examples_use_only_public_names():
    names = [name for _, name in iterate_imports(ROOT / "examples")]
    assert not [name for name in names if "_src" in name or (name[0] == "stagedflow" and not is_public(name))]


@pytest.mark.parametrize("name", ["custom_cond", "custom_scan"])
def test_example_primitive_takes_under_100_lines(name):
    assert len((ROOT / "examples" / f"{name}.py").read_text().splitlines()) < 100


def test_testing_loads_on_first_use_and_runs_under_absltest():
    program = """
import sys
import stagedflow as sf
assert "absl.testing" not in sys.modules
from absl.testing import absltest

class Test(sf.testing.ConformanceTest):
    operation = reference = staticmethod(abs)
    samples = lambda self: [(-1.0,)]

absltest.main(argv=["test", "Test.test_jit_on_cpu"])
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Ran 1 test" in result.stderr
