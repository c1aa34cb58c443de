"""Compare the arithmetic of kernels with NumPy's, bit for bit, on random loops that reuse and compare their values."""

import contextlib
import dataclasses
import functools
import random
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import stagedflow as sf
from stagedflow._compiler.cpu.backend import CpuBackend
from tests.campaign import Verdict
from tests.fuzz.arithmetic_operations import OPERATIONS
from tests.fuzz.fuzzer import enable_x64_globally, use_gpu_form
from tests.kernels import helpers
from tests.kernels.comparison import find_mismatches

# The values before a body's first statement: two carries, a row of `xs`, and a loop invariant.
_INPUT_COUNT = 4
_STEP_COUNT = 3
_LITERALS = [0.1, 0.9, 3, 41, -7, 0.5, 1, -1, 4097, 1e-3]
_FLOAT_ARITHMETIC = re.compile(r"stablehlo\.(add|subtract|multiply|divide) .*f(16|32|64)>")


@dataclasses.dataclass(frozen=True)
class Statement:
    """`operands` are indices into the body's inputs, followed by the results of its statements."""

    operation: str
    operands: tuple[int, ...]
    literal: float


@dataclasses.dataclass(frozen=True)
class Case:
    """`outputs` are indices like a statement's operands. The first two are the next carry, and the others are `ys`.

    `target` is "public" for `stagedflow.scan` with all its passes. The others force a kernel of that form.
    """

    seed: int
    dtype: str
    size: int
    statements: tuple[Statement, ...]
    outputs: tuple[int, ...]
    in_axes: tuple[int | None, ...]
    batch_size: int
    vector_width: int
    target: str


def generate(seed):
    rng, statements = random.Random(seed), []
    # Recent values are the likeliest, so that most have several users.
    draw_index = lambda: max(0, _INPUT_COUNT + len(statements) - rng.randint(1, rng.choice([2, 4, 8])))
    weights = [operation.weight for operation in OPERATIONS.values()]
    for name in rng.choices(list(OPERATIONS), weights, k=rng.randint(3, 24)):
        operands = [draw_index(), *(rng.choice([draw_index(), rng.randrange(_INPUT_COUNT)]) for _ in range(3))]
        statements.append(Statement(name, tuple(operands), rng.choice(_LITERALS)))
    value_count, unbatched_probability = _INPUT_COUNT + len(statements), rng.choice([0, 0.4, 1])
    other_outputs = [index for index in range(_INPUT_COUNT, value_count) if rng.random() < 0.3]
    return Case(
        seed,
        dtype=rng.choice(["float32"] * 4 + ["float64"] * 2 + ["bfloat16", "float16"]),
        size=rng.choice([3, 4, 8, 19, 131, 320]),
        statements=tuple(statements),
        outputs=(draw_index(), draw_index(), value_count - 1, *other_outputs),
        in_axes=tuple(None if rng.random() < unbatched_probability else 0 for _ in range(_INPUT_COUNT)),
        batch_size=rng.choice([2, 9, 19]),
        vector_width=rng.choice([1, 4, 8, 16]),
        target=rng.choice(["cpu", "cpu", "public", "public", "gpu threads", "gpu blocks"]),
    )


def _draw_operands(case):
    """Some are multiples of 0.1, whose products are often within an ulp of an integer or of each other."""
    rng, operands = np.random.default_rng(case.seed), []
    for rows, axis in zip([(), (), (_STEP_COUNT,), ()], case.in_axes, strict=True):
        shape = (*(() if axis is None else (case.batch_size,)), *rows, case.size)
        values = np.where(rng.random(shape) < 0.3, rng.integers(-30, 31, shape) * 0.1, rng.normal(size=shape))
        operands.append(values.astype(jnp.dtype(case.dtype)))
    return operands


def _run_loop(case, scan, apply, first, second, xs, invariant):
    def step(carry, row):
        values = [*carry, row, invariant]
        for statement in case.statements:
            operands = [values[index] for index in statement.operands]
            values.append(apply(OPERATIONS[statement.operation], *operands, row.dtype.type(statement.literal)))
        outputs = [values[index] for index in case.outputs]
        return outputs[:2], outputs[2:]

    return jax.tree.leaves(scan(step, [first, second], xs))


def _run_in_jax(case, scan, *operands):
    return _run_loop(case, scan, lambda operation, *args: operation.traced(*args), *operands)


@np.errstate(all="ignore")
def _run_in_numpy(case, *operands):
    """Return the results of one batch element, or None if it meets a subnormal, which a CPU kernel flushes."""
    subnormal_counts = []

    def check(x):
        smallest_normal = np.finfo(np.float64 if x.dtype == np.float64 else np.float32).smallest_normal
        subnormal_counts.append(np.count_nonzero((x != 0) & (abs(x.astype(np.float64)) < smallest_normal)))
        return x

    def scan(step, carry, xs):
        rows = []
        for x in xs:
            carry, row = step(carry, x)
            rows.append(row)
        return carry, list(map(np.stack, zip(*rows, strict=True)))

    results = _run_loop(case, scan, lambda operation, *args: check(operation.reference(check, *args)), *operands)
    return None if any(subnormal_counts) else results


def _run_in_kernel(case, operands):
    """Return None if some of the arithmetic is left to XLA, which contracts and reassociates it."""
    if case.target == "public":
        function = functools.partial(_run_in_jax, case, sf.scan)
        with mock.patch.object(CpuBackend, "min_speedup", 0):
            lowered = jax.jit(jax.vmap(function, case.in_axes) if 0 in case.in_axes else function).lower(*operands)
        return None if _FLOAT_ARITHMETIC.search(lowered.as_text()) else lowered.compile()(*operands)
    is_emulated = case.target != "cpu" and jax.default_backend() == "cpu"
    with use_gpu_form(case.target.removeprefix("gpu "), case.seed) if is_emulated else contextlib.nullcontext():
        function = functools.partial(_run_in_jax, case, lax.scan)
        return helpers.in_kernel(function, case.in_axes, case.vector_width)(*operands)


@enable_x64_globally()
def check(case):
    operands, is_batched = _draw_operands(case), 0 in case.in_axes
    if (results := _run_in_kernel(case, operands)) is None:
        return Verdict("not all in a kernel")
    results, compared_count = list(map(np.asarray, results)), 0
    for element in range(case.batch_size if is_batched else 1):
        references = _run_in_numpy(
            case, *(x if axis is None else x[element] for x, axis in zip(operands, case.in_axes, strict=True))
        )
        if references is None:
            continue
        compared_count += 1
        for index, (result, expected) in enumerate(zip(results, references, strict=True)):
            actual = result[element] if is_batched else result
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            if (is_wrong := find_mismatches(actual, expected)).any():
                values = f"{float(actual[is_wrong][0])} for {float(expected[is_wrong][0])}"
                return Verdict("wrong value", f"result {index} of batch element {element} has {values}")
    coverage = (case.dtype, case.target, *sorted({statement.operation for statement in case.statements}))
    return Verdict("agrees", "", coverage) if compared_count else Verdict("subnormal")


def generate_reductions(case):
    """Each lacks one statement, whose users get its first operand, or one of the `ys`."""
    for removed, statement in enumerate(case.statements, _INPUT_COUNT):
        renumber = lambda indices: tuple(statement.operands[0] if i == removed else i - (i > removed) for i in indices)
        kept = [other for index, other in enumerate(case.statements, _INPUT_COUNT) if index != removed]
        statements = tuple(dataclasses.replace(other, operands=renumber(other.operands)) for other in kept)
        yield dataclasses.replace(case, statements=statements, outputs=renumber(case.outputs))
    for removed in range(2, len(case.outputs)):
        yield dataclasses.replace(case, outputs=case.outputs[:removed] + case.outputs[removed + 1 :])


def describe(case):
    lines = [f"{index} = {statement}" for index, statement in enumerate(case.statements, _INPUT_COUNT)]
    return "\n".join([str(dataclasses.replace(case, statements=())), *lines])
