"""The terms that the cost models count. No test depends on the fitted seconds."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from stagedflow._compat.lowering import Target
from stagedflow._compat.transforms import create_unnamed_axis
from stagedflow._compat.version import COMPILES_LARGE_LOOPS
from stagedflow._cost import host, trip_counts
from stagedflow._cost.model import get_cost_model
from stagedflow._ir.batched_program import BatchedProgram

CPU, CUDA = get_cost_model(None), get_cost_model(Target(("cuda",), partitioned=False, exported=False))
STEP_COUNT = 10


def create_program(function, *shapes, batch_size=None, in_axes=None):
    jaxpr = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes))
    program = BatchedProgram.create_unbatched(jaxpr)
    if batch_size is None:
        return program
    return program.add_vmap(create_unnamed_axis(batch_size), in_axes or [0] * len(shapes), [0] * len(jaxpr.outvars))


def run_recurrence(state, weights):
    def step(state, _):
        return jnp.tanh(state @ weights), None

    return lax.scan(step, state, length=STEP_COUNT)[0]


def halve_until_small(x):
    def is_large(x):
        return x > 1

    def halve(x):
        return x / 2

    return lax.while_loop(is_large, halve, x)


def count_to_seven(x):
    def is_below_limit(carry):
        return carry[0] < 7

    def step(carry):
        return carry[0] + 1, jnp.sin(carry[1])

    return lax.while_loop(is_below_limit, step, (0, x))


def branch_on_sign(x):
    return lax.cond(x > 0, jnp.sin, jnp.cos, x)


@pytest.mark.parametrize(
    ("function", "shapes", "expected"),
    [
        (run_recurrence, [(4,), (4, 4)], STEP_COUNT),
        (count_to_seven, [()], 7),
        (halve_until_small, [()], trip_counts.DEFAULT_TRIP_COUNT),
        (jnp.sin, [()], 1),
    ],
)
def test_trip_count(function, shapes, expected):
    assert trip_counts.estimate_trip_count(create_program(function, *shapes).jaxpr.eqns[-1]) == expected


@pytest.mark.skipif(not COMPILES_LARGE_LOOPS, reason="this XLA runs the loop as thunks")
def test_loop_without_library_call_is_compiled_as_one_function():
    counts = CPU.count_xla_terms(create_program(run_recurrence, (16,), (16, 16)))
    assert (counts["xla_compiled_loop_step"], counts["xla_loop_step"]) == (STEP_COUNT, 0)
    assert counts["xla_gemv_column_multiplies"] == STEP_COUNT * 16 * 16


def test_batch_of_vectors_is_one_matrix_multiplication():
    counts = CPU.count_xla_terms(create_program(run_recurrence, (16,), (16, 16), batch_size=32, in_axes=[0, None]))
    assert counts["xla_loop_step"] == counts["xla_library_dot_call"] == STEP_COUNT
    assert counts["xla_library_dot_multiplies"] == STEP_COUNT * 32 * 16 * 16


def test_unbatched_value_is_computed_once():
    def scale(x, y):
        return x * jnp.sin(y)

    counts = CPU.count_xla_terms(create_program(scale, (8,), (8,), batch_size=100, in_axes=[0, None]))
    assert (counts["xla_expensive_elements"], counts["xla_cheap_elements"]) == (8, 800)


def test_elementwise_chain_is_one_fusion():
    def compute(x):
        return jnp.exp(x) * x + x

    counts = CPU.count_xla_terms(create_program(compute, (64,)))
    assert (counts["xla_thunk"], counts["xla_l1_bytes"]) == (1, 2 * 64 * 4)


def test_batched_index_runs_every_branch():
    assert CPU.count_xla_terms(create_program(branch_on_sign, ()))["xla_expensive_elements"] == 1
    assert CPU.count_xla_terms(create_program(branch_on_sign, (), batch_size=50))["xla_expensive_elements"] == 100


def test_batched_predicate_selects_carry_until_last_element_terminates():
    counts = CPU.count_xla_terms(create_program(halve_until_small, (), batch_size=256))
    step_count = counts["xla_compiled_loop_step"] + counts["xla_loop_step"]
    assert step_count > trip_counts.DEFAULT_TRIP_COUNT
    assert counts["xla_cheap_elements"] >= 3 * 256 * step_count


def test_large_fusion_is_split_between_threads(monkeypatch):
    four_cores = dataclasses.replace(host.get_host(), core_count=4)
    monkeypatch.setattr(host, "get_host", lambda: four_cores)
    counts = CPU.count_xla_terms(create_program(jnp.sin, (1 << 20,)))
    assert (counts["xla_expensive_elements"], counts["xla_parallel_thunk"]) == (1 << 18, 1)


def test_cuda_model_counts_launches_without_reading_host(monkeypatch):
    monkeypatch.delattr(host, "get_host")
    scan_counts = CUDA.count_xla_terms(create_program(run_recurrence, (16,), (16, 16)))
    assert (scan_counts["xla_launch"], scan_counts["xla_host_synchronization"]) == (4 * STEP_COUNT + 1, 0)
    while_counts = CUDA.count_xla_terms(create_program(halve_until_small, (), batch_size=256))
    assert while_counts["xla_host_synchronization"] == trip_counts.DEFAULT_TRIP_COUNT


@pytest.mark.parametrize("model", [CPU, CUDA])
@pytest.mark.parametrize("batch_size", [None, 0, 64])
def test_every_kind_of_operation_has_an_estimate(model, batch_size):
    def step(matrix, row):
        index = jnp.argmax(row)
        noise = jax.random.normal(jax.random.key(index), row.shape)
        row = jnp.linalg.solve(matrix, jnp.sort(row)) + jnp.fft.fft(noise).real + jnp.convolve(row, row, "same")
        matrix = matrix.at[jnp.argsort(row)].add(matrix.T @ matrix).at[index].set(jnp.cumsum(row))
        return matrix + jnp.linalg.eigh(matrix)[1], branch_on_sign(matrix[index].sum())

    def run(matrix, rows):
        return lax.scan(jax.checkpoint(step), matrix, rows)

    program = create_program(run, (8, 8), (STEP_COUNT, 8), batch_size=batch_size)
    assert model.estimate_xla_seconds(program) > 0
    work = model.estimate_jaxpr_seconds(program.jaxpr)
    assert work == pytest.approx(model.estimate_equations_seconds(program.jaxpr.eqns))
    overhead = model.estimate_overhead_seconds(program.jaxpr)
    assert model.estimate_jaxpr_seconds(program.jaxpr, with_overhead=True) == pytest.approx(work + overhead)
    assert model.estimate_jaxpr_seconds(program.jaxpr, 64) > work
