"""Random loops over whole arrays, run in random tiles along every inferred batch axis and compared with lax.

The arrays are integer cubes, so any axis can be mistaken for any other and every comparison is exact. Each operation
mixes the elements along the axes that it is given, and no others.
"""

import dataclasses
import random
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import stagedflow as sf
from stagedflow._compiler.schedule import selection as kernel_selection
from stagedflow._passes.batch_axes import selection
from stagedflow._passes.batch_axes.tiling import Tiling
from tests.campaign import Verdict
from tests.kernels import gpu_form

SIZE, STEP_COUNT = 6, 3
SHAPE = (SIZE,) * 3


def _map_along_axis(axis, function, *arrays):
    """Apply `function` to each 1-D slice along `axis`, with two nested `vmap`s."""
    moved = [jnp.moveaxis(x, axis, 2) for x in arrays]
    return jnp.moveaxis(jax.vmap(jax.vmap(function))(*moved), 2, axis)


def _get_key(x):
    return jax.random.fold_in(jax.random.key(1), x)


def _to_signed(bits):
    return (bits % 1000).astype(jnp.int32)


def _pad(x, axis, low, high, interior):
    config = [(low, high, interior) if i == axis else (0, 0, 0) for i in range(3)]
    return lax.pad(x, jnp.int32(7), config)


def _solve_triangular(x, y, axis):
    """A unit bidiagonal system, whose solution is exact."""
    matrices = jnp.moveaxis(x % 2, axis, 0).astype(jnp.float32) * jnp.eye(SIZE, k=-1)
    right_hand_sides = jnp.moveaxis(y % 8, axis, 0).astype(jnp.float32)
    solutions = lax.linalg.triangular_solve(matrices, right_hand_sides, left_side=True, lower=True, unit_diagonal=True)
    return jnp.moveaxis(solutions.astype(jnp.int32), 0, axis)


def _convolve(x, y, a, b):
    """Axis `a` of `x` is the batch, and axis `b` has the features."""
    numbers = lax.ConvDimensionNumbers((a, b, 3 - a - b), (0, 1, 2), (a, b, 3 - a - b))
    return lax.conv_general_dilated(x, y, (1,), [(2, 3)], dimension_numbers=numbers)


def _add_repeatedly(x, y, count):
    return lax.while_loop(lambda s: s[0] < count, lambda s: (s[0] + 1, s[1] + y), (0, x))[1]


def _increment_until_aligned(x):
    return lax.while_loop(lambda x: x[0] % 4 > 0, lambda x: x + 1, x)


def _compute_exclusive_cumsum(x, axis):
    def step(total, row):
        return total + row, total

    _, sums = lax.scan(step, jnp.zeros(SHAPE[1:], jnp.int32), jnp.moveaxis(x, axis, 0))
    return jnp.moveaxis(sums, 0, axis)


def _draw_with_split_keys(seed):
    def draw_bits(key):
        return jax.random.bits(key, SHAPE[1:], jnp.uint32)

    return _to_signed(jax.vmap(draw_bits)(jax.random.split(_get_key(seed), SIZE)))


# Each takes two cubes, a scalar that changes with the step, and two different axes.
OPERATIONS = {
    "map": lambda x, y, i, a, b: jnp.moveaxis(lax.map(lambda row: row * i + 1, jnp.moveaxis(x, a, 0)), 0, a) ^ y,
    "arithmetic": lambda x, y, i, a, b: x * 3 - y + i,
    "select": lambda x, y, i, a, b: jnp.where(x % 3 > 0, x, y),
    "broadcast": lambda x, y, i, a, b: x + lax.index_in_dim(y, 2, a),
    "iota": lambda x, y, i, a, b: x + lax.broadcasted_iota(jnp.int32, SHAPE, a),
    "transpose": lambda x, y, i, a, b: jnp.swapaxes(x, a, b),
    "transpose twice": lambda x, y, i, a, b: jnp.swapaxes(jnp.swapaxes(x, a, b) + 1, a, b),
    "reshape": lambda x, y, i, a, b: x.reshape(*SHAPE[:a], 2, 3, *SHAPE[a + 1 :]).swapaxes(a, a + 1).reshape(SHAPE),
    "regroup": lambda x, y, i, a, b: jnp.flip(x.reshape(2, SIZE, 3, SIZE), 2 * (a % 2)).reshape(SHAPE),
    "roll": lambda x, y, i, a, b: jnp.roll(x, 1, a),
    "flip": lambda x, y, i, a, b: jnp.flip(x, a),
    "shift": lambda x, y, i, a, b: _pad(x, a, 1, -1, 0),
    "dilate": lambda x, y, i, a, b: _pad(lax.slice_in_dim(x, 0, SIZE, 2, a), a, 0, 1, 1),
    "split": lambda x, y, i, a, b: jnp.concatenate(jnp.split(x, 2, a)[::-1], a),
    "stack": lambda x, y, i, a, b: jnp.stack(jnp.unstack(x, axis=a)[::-1], b),
    "sum": lambda x, y, i, a, b: x + y.sum(a, keepdims=True),
    "maximum": lambda x, y, i, a, b: x - y.max(a, keepdims=True),
    "argmax": lambda x, y, i, a, b: x + y.argmax(a, keepdims=True).astype(jnp.int32),
    "cumsum": lambda x, y, i, a, b: jnp.cumsum(x, a),
    "sort": lambda x, y, i, a, b: jnp.sort(x, a),
    "top_k": lambda x, y, i, a, b: _map_along_axis(a, lambda x: lax.top_k(x, SIZE)[0], x),
    "dot": lambda x, y, i, a, b: lax.dot_general(x, y, (((a,), (a,)), ((b,), (b,)))),
    "weights": lambda x, y, i, a, b: _map_along_axis(
        a, lambda x: x @ jnp.arange(SIZE**2, dtype=jnp.int32).reshape(SIZE, -1), x
    ),
    "outer": lambda x, y, i, a, b: x + (lambda line: jnp.outer(line, line))(jnp.moveaxis(y, a, 0)[:, 0, 0]),
    "gather": lambda x, y, i, a, b: jnp.take_along_axis(x, y % SIZE, a),
    "take": lambda x, y, i, a, b: jnp.take(x, (jnp.arange(SIZE) * 5 + i) % SIZE, a),
    "table": lambda x, y, i, a, b: (jnp.arange(SIZE, dtype=jnp.int32) ** 2)[x % SIZE],
    "scatter": lambda x, y, i, a, b: _map_along_axis(a, lambda x, y: x.at[y % SIZE].add(y), x, y),
    "histogram": lambda x, y, i, a, b: x + jnp.zeros(SIZE, jnp.int32).at[y % SIZE].add(1),
    "dynamic slice": lambda x, y, i, a, b: x + lax.dynamic_slice_in_dim(y, i, 1, a),
    "dynamic update": lambda x, y, i, a, b: lax.dynamic_update_slice_in_dim(x, lax.slice_in_dim(y, 0, 2, 1, a), i, a),
    "bitcast": lambda x, y, i, a, b: lax.bitcast_convert_type(x, jnp.uint8).sum(-1, dtype=jnp.int32),
    "bits": lambda x, y, i, a, b: x + _to_signed(jax.random.bits(_get_key(i), SHAPE, jnp.uint32)),
    "8-bit random bits": lambda x, y, i, a, b: x + jax.random.bits(_get_key(i), SHAPE[a:], jnp.uint8),
    "keys": lambda x, y, i, a, b: x + _draw_with_split_keys(i),
    "triangular solve": lambda x, y, i, a, b: _solve_triangular(x, y, a),
    "tile": lambda x, y, i, a, b: jnp.tile(lax.slice_in_dim(y, 0, 3, 1, a), [1 + (axis == a) for axis in range(3)]),
    "window": lambda x, y, i, a, b: lax.reduce_window(
        x, 0, lax.add, [1 + (k == a) for k in range(3)], (1, 1, 1), "SAME"
    ),
    "convolution": lambda x, y, i, a, b: _convolve(x, y, a, b),
    "fft": lambda x, y, i, a, b: jnp.round(jnp.fft.fft(jnp.fft.fft(x % 8, axis=a), axis=a).real).astype(jnp.int32),
    "cond": lambda x, y, i, a, b: lax.cond(i % 2 == 0, lambda: x + 1, lambda: jnp.flip(y, a)),
    "cond on data": lambda x, y, i, a, b: lax.cond(y[0, 0, 0] % 2 == 0, lambda: x + 1, lambda: y),
    "inner scan": lambda x, y, i, a, b: _compute_exclusive_cumsum(x, a),
    "inner while": lambda x, y, i, a, b: _add_repeatedly(x, y, i % 3),
    "batched while": lambda x, y, i, a, b: _map_along_axis(a, _increment_until_aligned, x),
}
# What a step adds to an accumulator or writes to `ys`. Each takes two cubes, the accumulator and an axis.
ACCUMULATIONS = {
    "none": lambda x, y, total, a: total,
    "sum": lambda x, y, total, a: total + x.sum(),
    "difference": lambda x, y, total, a: 5 - total - x.sum(a).T.sum(),
    "dot": lambda x, y, total, a: jnp.tensordot(x, y, ((a, a - 1), (a, a - 1))).sum() + total,
    "select": lambda x, y, total, a: total + jnp.where(jnp.arange(2) > 0, x.sum(), 3).sum(),
    "square": lambda x, y, total, a: total + (x.sum(a) ** 2).sum(),
    "maximum": lambda x, y, total, a: jnp.maximum(total, x.sum(a).max()),
}


@dataclasses.dataclass(frozen=True)
class Case:
    seed: int
    statements: tuple[tuple[str, int, int], ...]
    total: tuple[str, int]
    is_reversed: bool
    # 0 for the CPU's own schedule, and otherwise the threads of a GPU's block.
    gpu_form: str | None


def generate(seed):
    rng = random.Random(seed)
    # Most operations mix one axis, so that the others remain batch axes.
    preferred_axes = rng.sample(range(3), 2)
    draw_axes = lambda: preferred_axes if rng.random() < 0.7 else rng.sample(range(3), 2)
    statements = tuple((rng.choice(list(OPERATIONS)), *draw_axes()) for _ in range(rng.randint(1, 3)))
    total = rng.choice(["none", *ACCUMULATIONS]), rng.randrange(3)
    return Case(seed, statements, total, rng.random() < 0.3, rng.choice([None, None, None, "threads", "blocks"]))


def _run(case, flow, start, rows):
    def step(carry, row):
        (x, total, i), y = carry, row
        for name, a, b in case.statements:
            x, y = OPERATIONS[name](x, y, i, a, b), x
        total = ACCUMULATIONS[case.total[0]](x, y, total, case.total[1])
        return (x, total, i + 1), (y, total)

    return flow.scan(step, (start, jnp.int32(11), jnp.int32(1)), rows, reverse=case.is_reversed)


def check(case):
    rng, tilings = random.Random(case.seed), []

    def propose_tilings(jaxpr, axes, target):
        tilings.extend(
            [Tiling({axis: rng.choice([n for n in (1, 2, 3) if axis.size % n == 0]) for axis in axes})][: len(axes)]
        )
        return tilings[-1:] if axes else []

    def find_candidates(program, backend, policy=None, find=kernel_selection.find_candidates):
        _, kernel = min(find(program, backend, kernel_selection.Policy.REQUIRED), key=lambda candidate: candidate[0])
        return [(0, gpu_form.convert_kernel(kernel, case.gpu_form) if case.gpu_form else kernel)]

    start, *rows = np.random.default_rng(case.seed).integers(0, 99, (1 + STEP_COUNT, *SHAPE), np.int32)
    with (
        mock.patch.multiple(
            selection,
            MIN_STEP_SECONDS=0,
            MIN_TOTAL_SECONDS=0,
            MIN_SECONDS_PER_CARRY_ELEMENT=0,
            _CLEAR_SPEEDUP=0,
            propose_tilings=propose_tilings,
        ),
        mock.patch.object(kernel_selection, "find_candidates", find_candidates),
        gpu_form.emulate(8, is_reversed=case.seed % 2),
        jax.default_device(jax.devices("cpu")[0]),
    ):
        actual, expected = (jax.jit(lambda *xs: _run(case, flow, *xs))(start, np.stack(rows)) for flow in (sf, lax))
    for index, pair in enumerate(zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)):
        if not np.array_equal(*pair):
            return Verdict("wrong value", f"result {index}")
    names = [*(name for name, _, _ in case.statements), f"total {case.total[0]}"]
    return Verdict("agrees in tiles", coverage=tuple(names)) if tilings else Verdict("agrees, with no batch axis")


def generate_reductions(case):
    for removed in range(len(case.statements)):
        yield dataclasses.replace(case, statements=case.statements[:removed] + case.statements[removed + 1 :])
    if case.total[0] != "none":
        yield dataclasses.replace(case, total=("none", 0))


describe = str
