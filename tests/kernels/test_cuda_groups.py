"""Thread groups: every candidate is run on the CPU, and its use of memory and barriers is inspected."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from stagedflow._compat.lowering import Gpu
from stagedflow._compiler.cuda.backend import CudaBackend
from stagedflow._compiler.loops.ir import Instruction, While, walk_statements
from stagedflow._compiler.loops.opcodes import BLOCK_BARRIER, GROUP_BARRIER
from stagedflow._compiler.loops.verifier import verify_module
from stagedflow._compiler.schedule import gpu_candidates
from stagedflow._compiler.schedule.selection import find_candidates, find_fastest_kernel
from stagedflow._ir.batched_program import BatchedProgram
from tests.kernels import gpu_form
from tests.kernels.helpers import assert_same

pytestmark = pytest.mark.cpu
SMALL_GPU = Gpu(core_count=10, compute_capability=90, shared_memory_bytes=48 << 10, is_present=False)


def draw_normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32) / np.float32(np.sqrt(shape[0]))


def solve_poisson(b):
    def step(_, state):
        x, residual = state
        padded = jnp.pad(residual, 1)
        image = 5 * residual - padded[:-2, 1:-1] - jnp.roll(residual, 1, 1)
        rate = (residual * residual).sum() / (residual * image).sum()
        return x + rate * residual, residual - rate * image

    return lax.fori_loop(0, 5, step, (0 * b, b))


def run_recurrence(weights, xs, precision=None):
    def step(h, x):
        gate, candidate = jnp.split(jnp.dot(h, weights, precision=precision) + x, 2, -1)
        return jnp.tanh(candidate) * gate, h

    return lax.scan(step, xs[0, ..., : len(weights)], xs)


def fit_regression(rows, weights):
    return lax.fori_loop(0, 5, lambda _, w: w - jnp.tanh(rows @ w) @ rows, weights)


PROGRAMS = {
    "a stencil with sums": (solve_poisson, [draw_normal(40, 48)]),
    "a recurrence with matrix products": (run_recurrence, [draw_normal(16, 32), draw_normal(5, 64, 32)]),
    "a sum over ragged chunks": (fit_regression, [draw_normal(333, 20), draw_normal(20)]),
}


def trace_program(function, *args):
    return BatchedProgram.create_unbatched(jax.make_jaxpr(function)(*args))


def list_step_opcodes(kernel):
    loop = next(x for x in kernel.code.function.body if isinstance(x, While))
    return [x.opcode for x in walk_statements([loop]) if isinstance(x, Instruction)]


@pytest.mark.any_jax
@pytest.mark.parametrize("name", PROGRAMS)
def test_every_candidate_gives_the_results_of_xla(name, monkeypatch):
    monkeypatch.setattr(gpu_candidates, "_MIN_CLUSTER_WORK", 0)
    monkeypatch.setattr(gpu_candidates, "_MIN_GRID_WORK", 0)
    monkeypatch.setattr(gpu_candidates, "_GROUP_BLOCK_SIZE", 64)
    monkeypatch.setattr(gpu_candidates, "_MIN_WORK_FOR_LARGE_BLOCKS", 1 << 30)
    function, args = PROGRAMS[name]
    source, expected = trace_program(function, *args), jax.tree.leaves(function(*args))
    kernels = [
        kernel for _, kernel in find_candidates(source, CudaBackend(SMALL_GPU)) if kernel.schedule.block_size > 1
    ]
    assert {kernel.schedule.blocks_per_tile for kernel in kernels} == {1, 8, 10}
    assert any(kernel.schedule.uses_tensor_cores for kernel in kernels) == (function is run_recurrence)
    for i, kernel in enumerate(kernels):
        with gpu_form.emulate(is_reversed=i % 2):
            actual = jax.jit(lambda *xs, kernel=kernel: kernel.bind(xs, source.jaxpr.out_avals))(*args)
        assert_same(actual, expected, rtol=3e-3 if kernel.schedule.uses_tensor_cores else 1e-5)


@pytest.mark.parametrize(("precision", "capability"), [("highest", 90), ("high", 90), (None, 75)])
def test_tensor_cores_need_the_default_precision_and_a_gpu_that_has_them(precision, capability):
    source = trace_program(
        functools.partial(run_recurrence, precision=precision), *PROGRAMS["a recurrence with matrix products"][1]
    )
    candidates = find_candidates(source, CudaBackend(SMALL_GPU._replace(compute_capability=capability)))
    assert not any(kernel.schedule.uses_tensor_cores for _, kernel in candidates)


def test_weights_stay_in_registers_and_inputs_are_loaded_ahead():
    source = trace_program(run_recurrence, draw_normal(64, 128), draw_normal(4000, 128))
    _, kernel = find_fastest_kernel(source, CudaBackend(gpu_form.H100))
    loop = next(x for x in kernel.code.function.body if isinstance(x, While))
    loads = [x for x in walk_statements([loop]) if isinstance(x, Instruction) and x.opcode == "load"]
    assert {x.attribute.buffer.base for x in loads} == {"%p1", "%shared"}
    assert {x.results[0] for x in loads if x.attribute.buffer.base == "%p1"} <= set(loop.yields)
    assert "prefetch" in list_step_opcodes(kernel)


def find_grid_kernel(function, *args):
    candidates = find_candidates(trace_program(function, *args), CudaBackend(gpu_form.H100))
    return next(kernel for _, kernel in candidates if kernel.schedule.blocks_per_tile == 128)


def test_blocks_wait_for_each_other_only_where_data_crosses_them():
    normalize_rows = lambda x: lax.fori_loop(0, 9, lambda _, y: y / y.sum(1, keepdims=True), x)
    normalize_columns = lambda x: lax.fori_loop(0, 9, lambda _, y: y / y.sum(0, keepdims=True), x)
    by_rows, by_columns = (find_grid_kernel(f, draw_normal(512, 512)) for f in (normalize_rows, normalize_columns))
    assert GROUP_BARRIER not in list_step_opcodes(by_rows) and BLOCK_BARRIER in list_step_opcodes(by_rows)
    assert GROUP_BARRIER in list_step_opcodes(by_columns)


def test_the_verifier_finds_each_missing_barrier():
    kernel = find_grid_kernel(solve_poisson, draw_normal(256, 256))
    body = next(x for x in kernel.code.function.body if isinstance(x, While)).body
    indices = [i for i, x in enumerate(body) if getattr(x, "opcode", None) == GROUP_BARRIER]
    assert len(indices) >= 2
    for index in indices:
        original = list(body)
        body[index] = Instruction(BLOCK_BARRIER, [], ())
        with pytest.raises(AssertionError, match="accesses race"):
            verify_module(kernel.code.module)
        body[:] = original
