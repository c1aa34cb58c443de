"""The loop IR's analyses, on programs whose counts are known."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from stagedflow._compiler.llvm.instructions import RULES
from stagedflow._compiler.loops.liveness import count_max_live_registers
from stagedflow._compiler.loops.locality import estimate_missed_bytes
from stagedflow._compiler.loops.opcodes import OPCODES
from stagedflow._compiler.tensor.ir import Op
from stagedflow._compiler.tensor.pipeline import specialize_program
from stagedflow._cost.host import Processor
from tests.kernels import helpers

AVX2 = Processor("x86_64-unknown-linux-gnu", "haswell", "+avx,+avx2,+fma,+f16c")


def create_kernel(function, *shapes):
    return helpers.create_kernel(function, [np.zeros(shape, "f4") for shape in shapes], None, processor=AVX2)[0]


def iterate_matrix(matrix, vector):
    return lax.fori_loop(0, 10, lambda _, vector: vector @ matrix, vector)


def test_every_opcode_has_an_llvm_rule():
    assert RULES.keys() == OPCODES.keys()


def test_a_matrix_product_loads_less_than_it_multiplies():
    counts = create_kernel(jnp.matmul, (48, 64), (64, 32)).statistics.counts
    assert counts["fma"] == 48 * 64 * 32 / 8
    assert counts["load"] < 0.75 * counts["fma"] and not counts["gather"]


def test_a_recurrence_stalls_and_independent_steps_do_not():
    recurrence = create_kernel(lambda x: lax.fori_loop(0, 100, lambda _, x: 1 / (1 + x), x), ())
    independent = create_kernel(lambda xs: lax.map(lambda x: 1 / (1 + x), xs), (100,))
    assert recurrence.statistics.counts["stall_cycles"] > 1000
    assert independent.statistics.counts["stall_cycles"] == 0


def test_a_matrix_is_fetched_in_each_step_only_if_it_exceeds_the_cache():
    matrix_bytes, function = 4 * 128 * 128, create_kernel(iterate_matrix, (128, 128), (128,)).code.function
    small, large = estimate_missed_bytes(function, 1, [matrix_bytes // 2, 3 * matrix_bytes])
    assert small == pytest.approx(12 * matrix_bytes, rel=0.1)  # ten steps, and the copy that packs it
    assert large == 0


def test_register_pressure_follows_the_carry():
    def rotate(x):
        return lax.fori_loop(0, 100, lambda _, xs: [a * b for a, b in zip(xs, xs[1:] + xs[:1], strict=True)], list(x))

    assert 40 <= count_max_live_registers(create_kernel(rotate, (40,)).code.function) <= 2 * 40 + 8


def get_names(ops: list[Op]):
    return [op.name for op in ops]


def test_an_invariant_operand_is_packed_outside_the_loop():
    def iterate(weights, rows):
        return lax.fori_loop(0, 10, lambda _, rows: rows @ weights.T, rows)

    kernel = create_kernel(iterate, (32, 32), (20, 32))
    *prologue, loop = specialize_program(kernel.program, set(), AVX2.vector_bytes, 16).ops
    assert get_names(prologue)[-2:] == ["transpose", "materialize"]
    assert "transpose" not in get_names(loop.blocks[1].ops)
    assert not kernel.statistics.counts["gather"]


def test_an_expensive_value_with_two_users_is_materialized():
    def use_twice(x):
        cheap, expensive = x + 1, jnp.exp(x)
        return cheap * expensive, cheap - expensive

    ops = specialize_program(create_kernel(use_twice, (100,)).program, set(), AVX2.vector_bytes, 16).ops
    assert get_names(ops).count("materialize") == 1
    assert get_names(ops).index("materialize") == get_names(ops).index("exponential") + 1
