from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stagedflow as sf
from stagedflow._compiler.cpu.backend import CpuBackend
from tests.kernels.programs import count_kernels
from tests.reports import get_line

pytestmark = [pytest.mark.cpu, pytest.mark.filterwarnings("error::UserWarning")]
X = np.ones(2, np.float32)


@jax.jit
def double_until_large(x):
    return sf.while_loop(lambda v: v.sum() < 9, lambda v: v * 2, x)


def run_in_two_scopes(x):
    with jax.named_scope("first"):
        x = double_until_large(x) / 8
    with jax.named_scope("second"):
        return double_until_large(x)


def run_nested(x):
    step = lambda _, v: sf.fori_loop(0, 5, lambda i, u: u * u + i, v)
    return sf.fori_loop(0, 7, step, x)


@pytest.fixture
def prefers_xla(monkeypatch):
    monkeypatch.setattr(CpuBackend, "min_speedup", 1e9)


@pytest.fixture
def prefers_kernels(monkeypatch):
    monkeypatch.setattr(CpuBackend, "min_speedup", 0)


def test_override_applies_to_one_call_and_is_in_the_cache_key(prefers_xla):
    jitted = jax.jit(run_in_two_scopes)
    assert count_kernels(jitted.lower(X)) == 0
    with sf.force_kernels("second"):
        assert count_kernels(jitted.lower(X)) == 1
        assert [loop.runs_as for loop in sf.explain(jitted, X).loops] == ["xla", "kernel"]
        np.testing.assert_array_equal(jitted(X), [8, 8])
        with sf.forbid_kernels("second"):
            assert count_kernels(jitted.lower(X)) == 0
    with sf.force_kernels("second"):  # JAX has cached the program, which must give no warning
        assert count_kernels(jitted.lower(X)) == 1
    assert count_kernels(jitted.lower(X)) == 0


@pytest.mark.parametrize(("offset", "expected"), [(1, ["xla", "xla"]), (2, ["xla", "kernel"])])
@pytest.mark.parametrize("transform", [lambda f: f, jax.vmap])
def test_forbidden_loop_is_in_no_kernel(offset, expected, transform, prefers_kernels):
    with sf.forbid_kernels(Path(get_line(run_nested, offset)).name):
        report = sf.explain(transform(run_nested), X)
    assert [loop.runs_as for loop in report.walk()] == expected
    assert "`forbid_kernels` excludes the scan" in report.loops[0].reason


def test_forced_loop_with_a_batch_axis_runs_in_tiles(prefers_xla):
    iterate = jax.named_scope("sine")(lambda x: sf.fori_loop(0, 99, lambda _, v: jnp.sin(v), x))
    with sf.force_kernels("sine"):
        (loop,) = sf.explain(iterate, jax.ShapeDtypeStruct((4096,), "f4")).loops
    assert loop.runs_as == "kernel" and loop.passes[0].name == "batch_axes" and loop.passes[0].is_applied


@pytest.mark.parametrize("scope", ["checkpointed-fwd", "checkpointed-bwd"])
def test_forbidding_one_pass_of_a_library_loop_forbids_both(scope, installed):
    eqxi = pytest.importorskip("equinox.internal")
    solve = lambda x: eqxi.while_loop(lambda v: v < 9, lambda v: v * v, x, max_steps=4, kind="checkpointed")
    with sf.forbid_kernels(scope):
        report = sf.explain(jax.grad(solve), np.float32(2))
    assert {(x.gradient_pass, x.runs_as) for x in report.walk()} == {("forward", "xla"), ("backward", "xla")}


def test_backward_pass_follows_a_forward_pass_that_is_already_compiled():
    run_forward = lambda scope: jax.jit(lambda x: jax.vjp(jax.named_scope(scope)(double_until_large), x)[1])(X)
    lower_backward = lambda pullback: jax.jit(lambda f: f(X)).lower(pullback)
    with sf.forbid_kernels("early"):
        pullback = run_forward("early")
    assert count_kernels(lower_backward(pullback)) == 0
    pullback = run_forward("late")
    with pytest.warns(UserWarning, match="ignored for the while loop"), sf.forbid_kernels("late"):
        assert count_kernels(lower_backward(pullback)) == 1


def test_equal_eager_loops_are_selected_separately(prefers_xla, monkeypatch):
    def run_twice():
        sf.while_loop(lambda v: v < 9, lambda v: v * 2, 1.0)
        return sf.while_loop(lambda v: v < 9, lambda v: v * 3, 1.0)

    kernels, launch = [], CpuBackend.launch
    monkeypatch.setattr(CpuBackend, "launch", lambda *args: kernels.append(args[1]) or launch(*args))
    with sf.force_kernels(get_line(run_twice, 2)):
        assert run_twice() == 9
    assert len(kernels) == 1


@pytest.mark.parametrize("selector", ["sec", "absent.py:1", get_line(run_nested, 1)[-12:]])
def test_selector_that_matches_no_loop_warns(selector, prefers_xla):
    with pytest.warns(UserWarning, match="has matched no loop"), sf.forbid_kernels(selector):
        jax.jit(lambda x: run_nested(run_in_two_scopes(x))).lower(X)


def test_forced_loop_that_no_kernel_can_hold_warns():
    iterate = jax.named_scope("roots")(lambda x: sf.fori_loop(0, 3, lambda _, v: jnp.linalg.eig(v)[1].real, x))
    with pytest.warns(UserWarning, match="cannot be a kernel, because eig"), sf.force_kernels("roots"):
        jax.jit(iterate).lower(np.eye(2))


@pytest.mark.parametrize(("selectors", "error"), [((), TypeError), ((["a"],), TypeError), (("",), ValueError)])
def test_invalid_selectors(selectors, error):
    with pytest.raises(error, match="named scope"), sf.force_kernels(*selectors):
        pass
