"""`compare`: the results, time and memory of a function on plain JAX and with stagedflow."""

import dataclasses
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from stagedflow._compat.avals import Ref, Tracer
from stagedflow._compat.tracebacks import public
from stagedflow._ir.region import plain
from stagedflow._programs.arguments import bind_static_arguments
from stagedflow._programs.report_text import format_ratio, format_seconds
from stagedflow._rules import installed
from stagedflow._staging import names
from stagedflow._staging.arrays import split
from stagedflow.tree._structure import Structure

# The timed runs end at whichever limit comes first.
_MAX_TIMED_RUNS, _MAX_TIMING_SECONDS = 100, 1.0
_MAX_PRINTED_PATHS = 10


@dataclasses.dataclass(frozen=True)
class Measurement:
    """The costs of one side of a comparison.

    Args:
        run_seconds: The shortest of the timed runs.
        compile_seconds: The time to trace, lower and compile.
        temporary_bytes: XLA's temporary buffers, with the scratch memory of kernels. None if XLA does not report it.
    """

    run_seconds: float
    compile_seconds: float
    temporary_bytes: int | None


@dataclasses.dataclass(frozen=True, order=True)
class ArrayDifference:
    """How far one result is from plain JAX's. Both are infinite if a NaN or infinity is on only one side.

    Args:
        relative: `absolute`, divided by the largest finite magnitude in plain JAX's array.
        absolute: The largest magnitude of the elementwise difference.
    """

    relative: float
    absolute: float


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare`. It prints as a table.

    Args:
        jax: The costs on plain JAX.
        stagedflow: The costs with stagedflow.
        differences: For the path of each array in the result, its difference. The largest relative one is first.
    """

    jax: Measurement
    stagedflow: Measurement
    differences: Mapping[str, ArrayDifference]

    @property
    def speedup(self) -> float:
        return self.jax.run_seconds / self.stagedflow.run_seconds

    def __repr__(self) -> str:
        format_bytes = lambda count: "unknown" if count is None else f"{count:,} B"
        sides = self.jax, self.stagedflow
        rows = [
            ["", "JAX", "stagedflow"],
            ["run time", *(format_seconds(side.run_seconds) for side in sides)],
            ["compile time", *(format_seconds(side.compile_seconds) for side in sides)],
            ["temporary memory", *(format_bytes(side.temporary_bytes) for side in sides)],
        ]
        lines = [f"{label:16} {left:>16} {right:>16}" for label, left, right in rows]
        lines.append(f"speedup {format_ratio(self.speedup)}x")
        unequal = [(path, difference) for path, difference in self.differences.items() if difference.absolute]
        lines.append("largest differences:" if unequal else "the results are equal")
        lines += [f"  {path}: {x.absolute:.2g} ({x.relative:.2g} relative)" for path, x in unequal[:_MAX_PRINTED_PATHS]]
        if len(unequal) > _MAX_PRINTED_PATHS:
            lines.append(f"  and {len(unequal) - _MAX_PRINTED_PATHS} more, in `.differences`")
        return "\n".join(lines)


class _Executable(NamedTuple):
    compiled: jax.stages.Compiled
    compile_seconds: float
    structure: Structure

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        return jax.block_until_ready(self.compiled(*arrays))


def _compile_function(f: Callable[..., object], arrays: Sequence[Array]) -> _Executable:
    structures = []

    def call_flat(*xs: Array) -> list[Array]:
        results, structure = split(f(*xs))
        structures.append(structure)
        return results

    start = time.perf_counter()
    compiled = jax.jit(call_flat).lower(*arrays).compile()
    return _Executable(compiled, time.perf_counter() - start, structures[-1])


def _measure_executables(executables: Sequence[_Executable], arrays: Sequence[Array]) -> list[Measurement]:
    """The runs alternate, so that a change in the machine's load affects both sides."""
    run_seconds, deadline = [math.inf] * len(executables), time.perf_counter() + _MAX_TIMING_SECONDS
    for _ in range(_MAX_TIMED_RUNS):
        for i, executable in enumerate(executables):
            start = time.perf_counter()
            executable.run(arrays)
            run_seconds[i] = min(run_seconds[i], time.perf_counter() - start)
        if time.perf_counter() > deadline:
            break
    return [
        Measurement(seconds, x.compile_seconds, getattr(x.compiled.memory_analysis(), "temp_size_in_bytes", None))
        for seconds, x in zip(run_seconds, executables, strict=True)
    ]


def _convert_to_numbers(array: Array) -> np.ndarray:
    """Integers become Python's, whose differences neither overflow nor round."""
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    if array.dtype == jax.dtypes.float0:
        return np.zeros(0)
    is_inexact = jax.dtypes.issubdtype(array.dtype, np.inexact)
    return np.asarray(array).ravel().astype(np.complex128 if is_inexact else object)


def compute_difference(expected: Array, actual: Array) -> ArrayDifference:
    if expected.shape != actual.shape:
        return ArrayDifference(math.inf, math.inf)
    reference, other = _convert_to_numbers(expected), _convert_to_numbers(actual)
    is_unequal = (reference != other) & ((reference == reference) | (other == other))  # two NaNs are equal
    with np.errstate(invalid="ignore", over="ignore"):
        errors, magnitudes = (np.abs(x).astype(float) for x in (reference[is_unequal] - other[is_unequal], reference))
    absolute = float(np.where(np.isnan(errors), math.inf, errors).max(initial=0))
    scale = float(magnitudes[np.isfinite(magnitudes)].max(initial=0))
    return ArrayDifference(absolute and (absolute / scale if scale else math.inf), absolute)


@public
def compare(f: Callable[..., object], /, *args: object, **kwargs: object) -> Comparison:
    """Compile `f(*args, **kwargs)` on plain JAX and as after `install()`, run both repeatedly, and compare them.

    Args:
        f: The function to compare. Its effects happen in every run.
        *args: Its positional arguments. Arrays are traced, and Python numbers and other leaves are static.
        **kwargs: Its keyword arguments, which are treated alike.

    Returns:
        The largest difference of each result by path, and each side's run time, compile time and temporary memory.

    Raises:
        TypeError: If an argument is a `jax.ShapeDtypeStruct`, a tracer or a Ref.
        ValueError: If the two results differ in structure.
    """
    names.require_callable("compare", f=f)
    function, arrays = bind_static_arguments(f, args, kwargs)
    for array in arrays:
        if isinstance(array, jax.ShapeDtypeStruct | Tracer | Ref):
            raise TypeError(
                f"compare: both sides run on the same values, so each array must be concrete and immutable, but one "
                f"is a {type(array).__name__}."
            )
    arrays = [x if isinstance(x, Array) else jax.device_put(x) for x in arrays]
    with installed.enable_temporarily():
        optimized = _compile_function(function, arrays)
    try:
        with plain():
            reference = _compile_function(function, arrays)
    except Exception as error:
        error.add_note("compare: `f` compiles with stagedflow but not on plain JAX, so there is no reference.")
        raise
    paths, other_paths = (names.get_leaf_names(x.structure, "result") for x in (reference, optimized))
    if paths != other_paths:
        raise ValueError(f"compare: `f` returns {paths} on plain JAX, but {other_paths} with stagedflow.")
    differences = zip(paths, map(compute_difference, reference.run(arrays), optimized.run(arrays)), strict=True)
    ranked_differences = dict(sorted(differences, key=lambda item: item[1], reverse=True))
    jax_costs, our_costs = _measure_executables([reference, optimized], arrays)
    return Comparison(jax_costs, our_costs, ranked_differences)
