"""Random loops over several matrices, whose kernels fuse, pack, transpose and split them, compared with XLA.

The matrices are integers, so every comparison is exact.
"""

import contextlib
import dataclasses
import random
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stagedflow._compiler.tensor.short_axes import split_short_axes
from tests.campaign import Verdict
from tests.fuzz.fuzzer import use_gpu_form
from tests.kernels import guard_pages, helpers

MATRIX_COUNT, STEP_COUNT = 3, 3
ROW_COUNTS, COLUMN_COUNTS = (1, 5, 8, 17, 24, 32), (2, 3, 4, 8, 9, 15, 16, 20, 32, 48, 128)

# Each takes two matrices of the state, the loop-invariant weights, and the index of the step.
OPERATIONS = {
    "arithmetic": lambda x, y, w, i: x * 3 - y + i,
    "shared terms": lambda x, y, w, i: (lambda t: t * t - (t ^ x))((x + y) * (x - i) // 3 + 1),
    "select": lambda x, y, w, i: jnp.where(x > y, x, y + 1),
    "copy": lambda x, y, w, i: y,
    "product": lambda x, y, w, i: y @ w,
    "added product": lambda x, y, w, i: x + y @ w,
    "scaled product": lambda x, y, w, i: x - 3 * (y @ w.T),
    "two products": lambda x, y, w, i: x @ w + y @ w.T,
    "gram product": lambda x, y, w, i: x + x @ (y.T @ y),
    "left product": lambda x, y, w, i: (x @ y.T) @ x,
    "matrix-vector products": lambda x, y, w, i: x + y[0] @ w + w @ y[-1],
    "transpose": lambda x, y, w, i: x + y.T.reshape(x.shape),
    "row sums": lambda x, y, w, i: x + y.sum(1, keepdims=True),
    "column maxima": lambda x, y, w, i: x - y.max(0),
    "total": lambda x, y, w, i: x + (x * y).sum(),
    "argmin": lambda x, y, w, i: x + y.argmin(1, keepdims=True).astype(np.int32),
    "pairs": lambda x, y, w, i: (lambda d: (d * (d * d).sum(-1, keepdims=True)).sum(1))(x - y[:, None]),
    "roll rows": lambda x, y, w, i: x + jnp.roll(y, 1, 0),
    "roll columns": lambda x, y, w, i: x + jnp.roll(y, 1, 1),
    "reverse": lambda x, y, w, i: y[::-1, ::-1] + 1,
    "stack": lambda x, y, w, i: (lambda t: jnp.stack([t + j for j in range(x.shape[1])], 1))(x[:, 0] * y[:, -1] // 5),
    "gather": lambda x, y, w, i: x + y[x[:, 0] % len(x)],
    "update": lambda x, y, w, i: x.at[i % len(x)].set(y[0]),
    "cond": lambda x, y, w, i: lax.cond(i == 1, lambda: x + y @ w, lambda: y - x.sum(1, keepdims=True)),
    "inner loop": lambda x, y, w, i: lax.fori_loop(0, 2, lambda _, z: z + y @ w + z.max(1, keepdims=True), x),
}


@dataclasses.dataclass(frozen=True)
class Case:
    """A statement has an operation, the indices of its two operands, and that of the matrix which it replaces."""

    seed: int
    shape: tuple[int, int]
    statements: tuple[tuple[str, int, int, int], ...]
    is_split: bool
    thread_count: int
    gpu_form: str | None


def generate(seed):
    generator = random.Random(seed)
    draw_indices = lambda: (generator.randrange(MATRIX_COUNT) for _ in range(3))
    statements = tuple((generator.choice(list(OPERATIONS)), *draw_indices()) for _ in range(generator.randint(1, 6)))
    shape = generator.choice(ROW_COUNTS), generator.choice(COLUMN_COUNTS)
    return Case(
        seed,
        shape,
        statements,
        generator.random() < 0.7,
        generator.choice([1, 1, 3]),
        generator.choice([None] * 6 + ["blocks", "clusters", "grid"]),
    )


def _run_loop(case, weights, *matrices):
    def step(i, matrices):
        matrices = list(matrices)
        for name, first, second, target in case.statements:
            matrices[target] = OPERATIONS[name](matrices[first], matrices[second], weights, i)
        return tuple(matrices)

    return lax.fori_loop(np.int32(0), np.int32(STEP_COUNT), step, matrices)


def check(case):
    generator, run = np.random.default_rng(case.seed), lambda *args: _run_loop(case, *args)
    args = [
        generator.integers(-9, 9, shape, np.int32) for shape in [(case.shape[1],) * 2, *[case.shape] * MATRIX_COUNT]
    ]
    create_split_program = lambda jaxpr, create=helpers.create_program: split_short_axes(create(jaxpr))
    with (
        jax.default_device(jax.devices("cpu")[0]),
        mock.patch.object(helpers, "create_program", create_split_program)
        if case.is_split
        else contextlib.nullcontext(),
        use_gpu_form(case.gpu_form, case.seed) if case.gpu_form else helpers.use_cpu_threads(case.thread_count),
        guard_pages.use_guard_pages() if case.seed % 4 and jax.default_backend() == "cpu" else contextlib.nullcontext(),
    ):
        actual = jax.device_get(helpers.in_kernel(run, None)(*args))
    expected = jax.jit(run, compiler_options={"xla_backend_optimization_level": 0})(*args)
    is_equal = all(map(np.array_equal, actual, expected))
    return (
        Verdict("agrees", "", tuple(name for name, *_ in case.statements)) if is_equal else Verdict("wrong value", "")
    )


def generate_reductions(case):
    remove = lambda i: case.statements[:i] + case.statements[i + 1 :]
    return [dataclasses.replace(case, statements=remove(i)) for i in range(len(case.statements))]


def describe(case):
    return str(case)
