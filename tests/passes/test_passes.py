"""Each pass applies to one program, does not apply to a similar one, and preserves results."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import stagedflow as sf
from benchmarks.programs import draw_normal
from stagedflow._passes import log, strip_mining_analysis
from stagedflow.testing import TestCase
from tests.passes.programs import CASES, PROGRAMS, ScanProgram, compute_reaction, create_rnn, create_stencil
from tests.reports import collect_log_entries, get_applied_passes, get_temp_bytes

assert_close = TestCase().assertTreesClose


def find_gradient_passes(program):
    return get_applied_passes(partial(program.compute_value_and_gradient, sf), program.weights)


def assert_matches_lax(program):
    actual, expected = (jax.jit(partial(program.compute_value_and_gradient, flow)) for flow in (sf, lax))
    assert_close(actual(program.weights), expected(program.weights), rtol=1e-3)


def test_every_pass_has_a_case():
    assert {name for name, *_ in CASES} == set(log.PASS_NAMES) - {
        "batch_axes",
        "defer_callbacks",
        "convolution_layouts",
        "kernels",
        "group_lanes",
        "drop_lanes",
    }


@pytest.mark.parametrize(("name", "applicable", "inapplicable"), CASES, ids=[case[0] for case in CASES])
def test_pass_is_applied_only_if_enabled_and_profitable(name, applicable, inapplicable):
    assert name in find_gradient_passes(applicable)
    assert name not in find_gradient_passes(inapplicable)
    with sf.disable_passes(name):
        assert name not in find_gradient_passes(applicable)


@pytest.mark.parametrize("name", PROGRAMS)
def test_pass_preserves_value_and_gradient(name):
    assert_matches_lax(PROGRAMS[name])


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [48, 53])
def test_several_blocks_and_a_remainder(reverse, length, monkeypatch):
    monkeypatch.setattr(strip_mining_analysis, "MAX_BLOCK_BYTES", 100_000)
    assert_matches_lax(create_rnn(length, reverse))


def test_hoisting_takes_bounded_memory():
    def run_random_walk(key):
        def step(i, x):
            return x / 2 + jax.random.normal(jax.random.fold_in(key, i))

        return sf.fori_loop(0, 10**8, step, 0.0)

    assert "hoist_per_step" in get_applied_passes(run_random_walk, jax.random.key(0))
    assert get_temp_bytes(run_random_walk, jax.random.key(0)) < 32e6


def test_invariant_is_saved_once():
    def compute_loss(weights):
        def step(_, h):
            return jnp.tanh(jnp.exp(weights) @ h)

        return sf.fori_loop(0, 1000, step, jnp.ones(128)).sum()

    assert get_temp_bytes(jax.grad(compute_loss), jnp.ones((128, 128))) < 4e6


@pytest.mark.cpu
@pytest.mark.without_kernels
def test_cheap_function_of_a_broadcast_is_not_stored():
    def differentiate_repeatedly(wavenumbers, spectrum):
        def step(_, spectrum):
            return 2j * jnp.broadcast_to(wavenumbers[:, None], spectrum.shape) * spectrum

        return sf.fori_loop(0, 10, step, spectrum)

    text = jax.jit(differentiate_repeatedly).lower(jnp.ones(64), jnp.ones((64, 33), "complex64")).as_text()
    (loop_header,) = (line for line in text.splitlines() if "stablehlo.while" in line)
    assert loop_header.count("tensor<64x33x") == 1


@pytest.mark.parametrize("trip_count", [0, jnp.int32(0)])
def test_zero_trip_count_leaves_no_nan_in_gradient(trip_count):
    def compute_loss(weight, trip_count):
        def step(_, carry):
            return carry * jnp.sqrt(weight)

        return weight + sf.fori_loop(0, trip_count, step, 1.0)

    static_argnums = [1] if isinstance(trip_count, int) else []
    assert jax.jit(jax.grad(compute_loss), static_argnums=static_argnums)(-1.0, trip_count) == 1


def test_user_checkpoint_disables_recompute():
    program = create_stencil(1024, 40, jax.checkpoint(compute_reaction))
    log_entries = collect_log_entries(partial(program.compute_value_and_gradient, sf), program.weights)
    assert any("checkpoint of its own" in entry.detail for entry in log_entries)


def test_effects_keep_their_count_and_order():
    indices = []

    def record_index(index):
        indices.append(int(index))

    def step(weights, h, x):
        jax.debug.callback(record_index, x[1], ordered=True)
        return jnp.tanh(h + x[0] @ weights), None

    program = ScanProgram(step, draw_normal(0, 96, 96), jnp.zeros(96), (draw_normal(1, 50, 96), jnp.arange(50)))
    assert "hoist_per_step" in get_applied_passes(partial(program, sf), program.weights)
    program(sf, program.weights)
    jax.effects_barrier()
    assert indices == list(range(50))


def read_row(table, index):
    return table[index]


def read_row_in_branch(table, index):
    return sf.cond(index > 5, partial(read_row, table, index), partial(read_row, table, 0))


@pytest.mark.parametrize("read", [read_row, read_row_in_branch])
def test_gradient_of_lookup_does_not_copy_table(read):
    def compute_loss(table):
        def step(h, index):
            return jnp.tanh(h + read(table, index)), None

        return sf.scan(step, jnp.ones(8), jnp.arange(9))[0].sum()

    assert get_temp_bytes(jax.grad(compute_loss), jnp.ones((50_000, 8))) < 1e5


def run_empty_loop():
    return sf.fori_loop(0, 0, lambda i, x: x + i, 0.0)


def run_scan_with_constant_carry():
    return sf.scan(lambda carry, _: (1.0, carry), 0.0, length=5, unroll=2)


@pytest.mark.parametrize("run", [run_empty_loop, run_scan_with_constant_carry])
def test_kernel_compiles_when_its_input_is_eliminated(run):
    with sf.plain():
        expected = run()
    assert_close(run(), expected)


def test_error_names_unknown_pass():
    with pytest.raises(ValueError, match=r"no pass 'unrol'.*kernels"), sf.disable_passes("unrol"):
        pass
