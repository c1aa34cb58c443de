import pickle
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stagedflow as sf
from stagedflow._compiler.cpu.backend import CpuBackend
from stagedflow._passes import log
from stagedflow._programs import tracking
from tests.reports import get_line

W = jnp.ones((8, 8))


def run_model(flow, W, mode="train"):
    def step(_, h):
        return jnp.tanh(jnp.exp(W) @ h)

    h = flow.fori_loop(0, 100, step, jnp.ones(8))
    return flow.cond(h[0] > 0, jnp.sum, lambda h: h[0] * len(mode), h)


def run_branching_scan(x):
    step = lambda x, _: (sf.cond(x.sum() > 0, lambda: jnp.sin(x) - 1, lambda: jnp.cos(x) + 1), None)
    with jax.named_scope("solver"):
        return sf.scan(step, x, None, 1000)[0].sum()


def double_until_large(x):
    return sf.while_loop(lambda v: v.sum() < 9, lambda v: v * 2, x).sum()


@pytest.mark.parametrize("flow", [sf, jax.lax])
def test_report_lists_call_sites_and_passes(flow):
    report = sf.explain(lambda W, mode: run_model(flow, W, mode), W, mode="test")
    assert [(loop.kind, loop.location) for loop in report.loops] == [
        ("scan", get_line(run_model, 4)),
        ("cond", get_line(run_model, 5)),
    ]
    assert report.startswith(f"scan of 100 steps at {get_line(run_model, 4)}: ")
    assert "  fired    hoist_invariants" in report and re.search(r"declined weight_layouts: \w+", report)
    assert ("written with jax.lax" in report) == bool(report.loops_if_installed) == (flow is jax.lax)
    assert pickle.loads(pickle.dumps(report)).loops == report.loops


def test_disabled_pass_is_reported():
    with sf.disable_passes("hoist_invariants"):
        assert f"hoist_invariants: {log.DISABLED_REASON}" in sf.explain(run_model, sf, W)


def test_only_a_gradient_saves_bytes_or_recomputes():
    def run_stencil(u):
        return sf.fori_loop(0, 99, lambda _, u: jnp.tanh(u * u) * u * (1 - u), u).sum()

    with sf.disable_passes("kernels"):
        primal, gradient = (sf.explain(f, jnp.ones(4096)) for f in (run_stencil, jax.grad(run_stencil)))
    assert not re.search(r"saves \d|(fired|declined) +recompute", primal)
    assert "fired    recompute" in gradient
    assert [(x.gradient_pass, x.saved_bytes) for x in gradient.loops] == [
        ("forward", 99 * 4096 * 4),
        ("backward", None),
    ]


@pytest.mark.cpu
def test_cond_is_nested_in_its_kernel(monkeypatch):
    monkeypatch.setattr(CpuBackend, "min_speedup", 0)
    report = sf.explain(run_branching_scan, jax.ShapeDtypeStruct((16,), "f4"))
    scan, cond = report.walk()
    assert (scan.runs_as, scan.scope, cond.runs_as, scan.children) == ("kernel", "solver", "inside_kernel", (cond,))
    assert f"\n  cond with 2 branches at {get_line(run_branching_scan, 1)}: inside the enclosing kernel." in report
    assert 0 < scan.kernels[0].estimated_speedup < np.inf and "estimated speedup" in report


@pytest.mark.cpu
def test_backward_pass_in_xla_is_reported(monkeypatch):
    monkeypatch.setattr(CpuBackend, "min_speedup", 0)
    printing_sin = jax.custom_vjp(jnp.sin)
    printing_sin.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (jax.debug.print("{}", g) or g * jnp.cos(x),))
    report = sf.explain(jax.grad(lambda x: sf.fori_loop(0, 9, lambda _, v: printing_sin(v), x)), jnp.float32(1))
    assert [(x.gradient_pass, x.runs_as) for x in report.loops] == [("forward", "kernel"), ("backward", "xla")]
    assert re.search(r"^backward pass: reversed scan .* compiled by XLA, .* because debug_", report, re.MULTILINE)


@pytest.mark.cpu
def test_refusal_has_the_line_shape_and_limit():
    def iterate_sine(x):
        return sf.while_loop(lambda v: v[0] < 1, jax.jit(lambda v: jax.lax.sin(v)), x)

    (loop,) = sf.explain(iterate_sine, jax.ShapeDtypeStruct((1 << 23,), "f4")).loops
    operation = f"sin of float32[8388608] at {get_line(iterate_sine, 1)}"
    assert loop.reason == f"its {operation} has 8,388,608 elements; the limit is 4,194,304"


@pytest.mark.parametrize("transform", [jax.grad, lambda f: jax.grad(lambda x: jax.vmap(f)(x).sum())])
@pytest.mark.without_kernels
def test_both_passes_of_a_while_loop_have_its_line(transform):
    report = sf.explain(transform(double_until_large), W)
    assert {(x.gradient_pass, x.location) for x in report.loops} == {
        (name, get_line(double_until_large, 1)) for name in ("forward", "backward")
    }


@pytest.mark.without_kernels
def test_library_loop_is_listed_at_each_line_that_calls_it(installed):
    eqx = pytest.importorskip("equinox")
    eqxi = pytest.importorskip("equinox.internal")
    solve, is_small = eqx.filter_jit(eqxi.while_loop), lambda v: v < 9

    def solve_twice(x):
        x = solve(is_small, jnp.exp, x, kind="lax")
        return solve(is_small, jnp.exp, x, kind="lax")

    loops = sf.explain(solve_twice, np.float32(1)).loops
    assert [x.location for x in loops] == [get_line(solve_twice, 1), get_line(solve_twice, 2)]
    assert all(x.library_location.startswith("equinox/") for x in loops)


def test_unused_loops_and_those_of_the_generator_are_not_listed(installed):
    def split_key(key):
        double_until_large(W)
        return jax.random.split(key, 200)

    assert sf.explain(split_key, jax.random.key(0)) == sf.explain(jnp.sin, 1.0) == "There is no loop or branch."


@pytest.mark.parametrize("f", [jax.vmap(run_branching_scan), jax.grad(double_until_large)])
def test_tracking_does_not_change_the_program(f):
    with tracking.collect_programs():
        tracked = jax.jit(f).lower(W).as_text()
    assert tracked == jax.jit(f).lower(W).as_text()


def test_explain_does_not_execute_the_function():
    assert "while loop" in sf.explain(lambda x: sf.while_loop(lambda _: True, jnp.sin, x), jnp.ones(2))


@pytest.mark.cpu
def test_profiler_shows_the_line_and_scope_of_a_kernel(tmp_path, monkeypatch):
    monkeypatch.setattr(CpuBackend, "min_speedup", 0)
    compiled = jax.jit(run_branching_scan).lower(W).compile()
    with jax.profiler.trace(tmp_path):
        compiled(W).block_until_ready()
    (path,) = tmp_path.rglob("*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(path)).planes
    name = "kernel_" + re.sub(r"\W", "_", Path(get_line(run_branching_scan, 1)).name)
    assert name in {event.name.partition(".")[0] for plane in planes for line in plane.lines for event in line.events}
    assert f"jit(run_branching_scan)/solver/{name}".encode() in path.read_bytes()
