"""Selection between a kernel and XLA's loop, and among schedules. Nothing here is timed."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

import stagedflow as sf
from benchmarks.regret import compile_program
from stagedflow._compiler.errors import UnsupportedError
from stagedflow._compiler.schedule import legality
from stagedflow._cost import host

pytestmark = pytest.mark.cpu


def select_kernels(function, *shapes):
    return compile_program(function, [jax.ShapeDtypeStruct(shape, "f4") for shape in shapes])[1]


def iterate_dot(weights, state):
    return sf.fori_loop(0, 20, lambda _, state: jnp.tanh(state @ weights), state)


def test_small_dots_get_a_kernel_and_a_large_shared_matrix_does_not():
    batched = jax.vmap(iterate_dot, (None, 0))
    assert select_kernels(batched, (4, 4), (4096, 4))
    with sf.disable_passes("batch_axes"):
        assert not select_kernels(batched, (1024, 1024), (64, 1024))


def test_unbatched_work_is_not_repeated_in_each_tile():
    def accumulate(matrix, total):
        def step(_, carry):
            return jnp.tanh(carry[0] @ matrix), carry[1] + carry[0][0, 0]

        return sf.fori_loop(0, 50, step, (matrix, total))[1]

    kernels = select_kernels(jax.vmap(accumulate, (None, 0)), (32, 32), (1 << 16,))
    assert all(kernel.schedule.grid.tile_count < 64 for kernel in kernels)


def test_a_table_of_which_little_is_read_is_not_transposed():
    def chase_indices(row):
        return sf.fori_loop(0, 100, lambda _, x: row[jnp.int32(x * 7919) % len(row)], row[0])

    (kernel,) = select_kernels(jax.vmap(chase_indices), (128, 4000))
    assert not any(layout.minor for layout in kernel.schedule.layouts)


def test_an_illegal_candidate_only_loses(monkeypatch):
    def refuse_simd_lanes(kernel, holds_checkpoints):
        if kernel.schedule.grid.width > 1:
            raise UnsupportedError("it has SIMD lanes")

    monkeypatch.setattr(legality, "check_resources", refuse_simd_lanes)
    (kernel,) = select_kernels(jax.vmap(iterate_dot), (256, 16, 16), (256, 16))
    assert kernel.schedule.grid.width == 1


@pytest.mark.parametrize("width", [4, 64, 512])
def test_gpu_selection_ignores_the_host(monkeypatch, width):
    def lower(**fields):
        machine = dataclasses.replace(actual_host, **fields)
        monkeypatch.setattr(host, "get_host", lambda: machine)
        jax.clear_caches()
        traced = jax.jit(jax.vmap(iterate_dot, (None, 0))).trace(jnp.ones((width, width)), jnp.ones((32, width)))
        return traced.lower(lowering_platforms=("cuda",)).as_text()

    actual_host = host.get_host()
    assert lower(core_count=1, l1_bytes=1 << 10, l2_bytes=1 << 12) == lower(core_count=256, l2_bytes=1 << 26)


@pytest.mark.cpu
@pytest.mark.parametrize(("width", "is_kernel"), [(64, True), (1024, False)])
def test_branches_with_large_shared_weights_stay_with_xla(width, is_kernel):
    def run_experts(weights, choice, x):
        return sf.switch(choice, [lambda w=w: jnp.tanh(x @ w) for w in weights])

    weights, xs = [jax.ShapeDtypeStruct((width, width), "f4")] * 4, jax.ShapeDtypeStruct((512, width), "f4")
    text = jax.jit(jax.vmap(run_experts, (None, 0, 0))).lower(weights, jnp.arange(512) % 4, xs).as_text()
    assert ("stagedflow_kernel" in text) == is_kernel
