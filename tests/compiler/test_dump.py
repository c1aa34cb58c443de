"""`STAGEDFLOW_DUMP` writes every level of the compiler, with the user's source lines."""

import inspect

import jax
import jax.numpy as jnp
import pytest

import stagedflow as sf


def step(x, _):
    return x * 0.5 + jnp.tanh(x), None


def run_loop(x):
    return sf.scan(step, x, length=1000)[0]


STEP_LINE = inspect.getsourcelines(step)[1] + 1


def lower(platform):
    return jax.jit(jax.vmap(run_loop)).trace(jnp.ones(64)).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize(("platform", "assembly"), [("cpu", "s"), ("cuda", "ptx")])
def test_each_stage_is_dumped_with_source_lines(platform, assembly, tmp_path, monkeypatch):
    undumped = lower(platform)
    monkeypatch.setenv("STAGEDFLOW_DUMP", str(directory := tmp_path / "new directory"))
    jax.clear_caches()
    assert lower(platform) == undumped
    stages = {path.name.split("-", 2)[2]: path.read_text() for path in sorted(directory.iterdir(), reverse=True)}
    passes = ["import", "legalize_complex", "fold_transposes", "assign_layouts", "plan_fusion"]
    for name in ("input.jaxpr", "stablehlo.mlir", *(f"{name}.tensor" for name in passes), "selected.loops"):
        assert f"test_dump.py:{STEP_LINE}" in stages[name].replace('":', ":"), name
    assert f"test_dump.py:{STEP_LINE}" in stages[f"source_lines.{assembly}"]
    assert "@tile(" in stages["kernel.ll"]
    assert (".entry stagedflow_" in stages.get("kernel.ptx", "")) == (platform == "cuda")
