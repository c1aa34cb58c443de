"""Compare random programs with lax and with a Python loop: on values, gradients and effects, memory and time."""

import contextlib
import functools
import io
import statistics

import jax
import jax.numpy as jnp
import numpy as np

from tests.campaign import Verdict, summarize_error
from tests.differential import execution, generator, histories, layers, shrinker
from tests.differential.operations import get_operations, uses_feature
from tests.differential.programs import DERIVATIVES, FLOAT_KINDS, Block, iterate_statements

_TOLERANCES = {"float64": 1e-6, "float32": 3e-4, "float16": 2e-2, "bfloat16": 1e-1}
_DOCUMENTED_ERRORS = ("which must not happen twice", "A while loop that uses a Ref has a gradient under")
# Each limit is a factor to apply to lax's measurement, and an offset to add.
_MEMORY_LIMIT, _COMPILE_TIME_LIMIT, _RUN_TIME_LIMIT = (1.25, 16 << 20), (3, 1.0), (1.5, 0.0005)
_HISTORY_INTERVAL = 25
_LARGE_BYTES = 128 << 20


def generate(seed):
    return generator.generate(seed) if (seed + 1) % _HISTORY_INTERVAL else histories.History(seed)


def generate_reductions(case):
    return () if isinstance(case, histories.History) else shrinker.generate_reductions(case)


describe = repr


def _get_tolerance(case):
    """Return the tolerance of the least precise dtype. Some operations use float32 in any program."""
    names = {name for s in iterate_statements(case.body) if not isinstance(s, Block) for name in (s.result, *s.args)}
    dtypes = [case.dtype, *(case.dtype_of(name) for name in names if name[0] == "w")]
    dtypes += ["float32"] * any(operation.family in ("routines", "keys") for operation in get_operations(case))
    return max(_TOLERANCES[jnp.finfo(dtype).dtype.name] for dtype in dtypes)


def _find_mismatches(actual, expected, tolerance):
    """Return the mask of mismatching elements for each output."""

    def find_output_mismatches(actual_output, expected_output):
        if not jnp.issubdtype(expected_output.dtype, jnp.inexact):
            return np.asarray(actual_output != expected_output)
        a, b = (
            x if x.dtype.kind == "c" or x.dtype.itemsize > 2 else x.astype(np.float32)
            for x in (actual_output, expected_output)
        )
        magnitudes = abs(b[np.isfinite(b)][:: 1 + b.size // 10_000])
        scale = np.maximum(abs(b), max(1, np.quantile(magnitudes, 0.9)) if magnitudes.size else 1)
        return ~np.asarray((a == b) | (np.isfinite(b) & (abs(a - b) <= tolerance * scale)) | ((a != a) & (b != b)))

    return {name: find_output_mismatches(actual[name], expected_output) for name, expected_output in expected.items()}


def _count_mismatches(mismatches):
    return sum(int(mask.sum()) for mask in mismatches.values())


def _describe_difference(actual, expected, tolerance):
    """Describe the first mismatching output, or return None."""
    get_types = lambda values: {name: (x.shape, x.dtype) for name, x in values.items()}
    if get_types(actual) != get_types(expected):
        return f"the types are {get_types(actual)}, not {get_types(expected)}"
    for name, mask in _find_mismatches(actual, expected, tolerance).items():
        if mask.any():
            location = f"{np.argwhere(mask)[:3].tolist()}, {mask.sum()} of {mask.size}"
            return f"{name} has {actual[name][mask][:3]}, expected {expected[name][mask][:3]} at {location}"
    return None


def _find_wrong_zero_signs(case, actual, expected):
    """Return the outputs with a wrongly signed zero. Sums are exempt: their sign depends on the summation order."""
    if not case.special_values or any(op.family in ("dots", "sums", "linalg", "mixed") for op in get_operations(case)):
        return []
    find_negative_zeros = lambda x: (x == 0) & np.signbit(x.real.astype(float))
    names = [name for name in expected if name.removeprefix("ys_")[0] in FLOAT_KINDS]
    return [name for name in names if np.any(find_negative_zeros(expected[name]) != find_negative_zeros(actual[name]))]


def _is_sensitive(case, inputs, actual, reference):
    """Return whether perturbing the inputs by a few ulps changes about as many elements as mismatch."""
    rng, tolerance, changed_count = np.random.default_rng(0), _get_tolerance(case), 0
    for ulps in (2, 2, 8, 8):
        perturb = lambda x: np.asarray(x * (1 + ulps * float(jnp.finfo(x.dtype).eps) * rng.choice([-1, 1], x.shape)))
        perturbed_inputs = {
            name: perturb(x).astype(x.dtype) if name[0] in FLOAT_KINDS else x for name, x in inputs.items()
        }
        changed_count += _count_mismatches(
            _find_mismatches(
                execution.convert_to_numpy(reference.rerun(perturbed_inputs)), reference.values, tolerance / 4
            )
        )
    return (
        changed_count and _count_mismatches(_find_mismatches(actual, reference.values, tolerance)) <= 5 * changed_count
    )


def _compare_values(case, inputs, actual, reference):
    """Return a verdict, or None if the values agree."""
    if case.has_layer(*DERIVATIVES) and not all(np.isfinite(x).all() for x in reference.values.values()):
        return Verdict("no finite derivative")
    if (difference := _describe_difference(actual, reference.values, _get_tolerance(case))) is None:
        return None
    is_sensitive = not difference.startswith("the types") and _is_sensitive(case, inputs, actual, reference)
    return Verdict("sensitive to rounding" if is_sensitive else "wrong value", difference)


def _compare_with_python(case, inputs, outcome, get_lax_outcome):
    expected = execution.run_in_python(case, inputs)
    if expected.error:
        return Verdict("no reference", summarize_error(expected.error))
    if (verdict := _compare_values(case, inputs, outcome.values, expected)) and not verdict.is_fault:
        return verdict
    if verdict:
        is_same_in_lax = not get_lax_outcome().error and not _describe_difference(
            outcome.values, get_lax_outcome().values, _get_tolerance(case)
        )
        return Verdict("lax differs from Python too" if is_same_in_lax else verdict.kind, verdict.detail)
    if outcome.events != expected.events:
        return Verdict("wrong effects", f"{outcome.events[:30]}, expected {expected.events[:30]}")
    wrong_sign_names = _find_wrong_zero_signs(case, outcome.values, expected.values)
    if (
        wrong_sign_names
        and not get_lax_outcome().error
        and not _find_wrong_zero_signs(case, get_lax_outcome().values, expected.values)
    ):
        return Verdict("wrong value", f"a zero in {wrong_sign_names} has the wrong sign")
    return Verdict("agrees with Python")


def _exceeds_limit(outcome, lax_outcome, limit):
    return outcome > limit[0] * lax_outcome + limit[1]


def _measure_run_seconds(outcome, inputs):
    """Take the median, because the first run has page faults, and a running thread's CPU time is reported late."""
    return statistics.median(execution.measure_cpu_time(lambda: outcome.rerun(inputs))[1] for _ in range(3))


def _may_be_an_outlier(outcome, inputs):
    if _exceeds_limit(outcome.seconds_to_compile, 0, _COMPILE_TIME_LIMIT):
        return True
    is_slow = lambda seconds: _exceeds_limit(seconds, 0, _RUN_TIME_LIMIT)
    return (
        outcome.temporary_bytes is not None
        and is_slow(outcome.seconds_to_run)
        and is_slow(_measure_run_seconds(outcome, inputs))
    )


def _find_time_outliers(inputs, outcome, lax_outcome):
    if _exceeds_limit(a := outcome.seconds_to_compile, b := lax_outcome.seconds_to_compile, _COMPILE_TIME_LIMIT):
        yield f"It compiles in {a:.1f} s, and lax in {b:.1f} s."
    if _exceeds_limit(
        a := _measure_run_seconds(outcome, inputs), b := _measure_run_seconds(lax_outcome, inputs), _RUN_TIME_LIMIT
    ):
        yield f"It runs in {1e3 * a:.1f} ms, and lax in {1e3 * b:.1f} ms."


def _find_large_batch_memory_outliers(case, inputs, outcome):
    """Compile some programs with a large batch, without running them. Small arrays would not reveal a copy."""
    sizes = [layer.size for layer in case.layers if layer.kind == "vmap"]
    if case.data_seed % 3 or len(sizes) != 1 or uses_feature(case, "cross_batch"):
        return
    (batched_names,) = ({*layer.names, "element_index"} for layer in case.layers if layer.kind == "vmap")
    nbytes = (
        sum(x.nbytes for x in (*outcome.values.values(), *map(inputs.get, batched_names))) + outcome.temporary_bytes
    )
    batch_size = sizes[0] * _LARGE_BYTES // nbytes
    large_case = case.replace(layers=tuple(x.replace(size=batch_size) if x.kind == "vmap" else x for x in case.layers))
    get_shape = lambda name, x: (batch_size, *x.shape[1:]) if name in batched_names else x.shape
    types = {name: jax.ShapeDtypeStruct(get_shape(name, x), x.dtype) for name, x in inputs.items()}
    measure_bytes = lambda run: run(large_case, types).temporary_bytes or 0
    is_large = batch_size > sizes[0] and _exceeds_limit(
        a := measure_bytes(execution.run_with_stagedflow), 0, _MEMORY_LIMIT
    )
    if is_large and _exceeds_limit(a, b := measure_bytes(execution.run_with_lax), _MEMORY_LIMIT):
        yield f"With a batch size of {batch_size} it takes {a >> 20} MB, and lax {b >> 20} MB."


def _check_two_elements_in_python(case, inputs, outcome):
    """Check two batch elements of some programs against Python, which is slower than both compilers."""
    kinds = [layer.kind for layer in case.layers if layer.kind in ("vmap", *DERIVATIVES)]
    is_vmap_outermost = kinds == sorted(kinds, key="vmap".__eq__)
    is_short = generator.estimate_python_statements(case) * 2 ** kinds.count("vmap") <= generator.MAX_PYTHON_STATEMENTS
    if case.data_seed % 5 or not is_vmap_outermost or not is_short or uses_feature(case, "cross_batch"):
        return None
    small_case = case.replace(layers=tuple(layer.replace(size=2) for layer in case.layers))
    expected = execution.run_in_python(small_case, layers.select_boundary_elements(case, inputs, are_inputs=True))
    actual = layers.select_boundary_elements(case, outcome.values, are_inputs=False)
    return not expected.error and not _describe_difference(actual, expected.values, _get_tolerance(case))


def _compare_with_lax(case, inputs, outcome, lax_outcome):
    if lax_outcome.error:
        return Verdict("no reference", summarize_error(lax_outcome.error))
    if verdict := _compare_values(case, inputs, outcome.values, lax_outcome):
        return verdict
    # Only stagedflow's version of a program has guards, which add work.
    has_guards = any("g" in operation.signature for operation in get_operations(case))
    is_measured = outcome.temporary_bytes is not None and not has_guards
    if is_measured and _exceeds_limit(a := outcome.temporary_bytes, b := lax_outcome.temporary_bytes, _MEMORY_LIMIT):
        return Verdict("more memory", f"{a >> 20} MB, and lax takes {b >> 20} MB")
    kind = {None: "agrees with lax", True: "agrees with lax and Python", False: "lax differs from Python too"}
    has_progress_bar = any(
        "progress" in dict(getattr(s, "options", ())) for s in iterate_statements(case.body)
    )  # lax has none
    outliers = ()
    if is_measured and not has_progress_bar:
        outliers = (
            *_find_time_outliers(inputs, outcome, lax_outcome),
            *_find_large_batch_memory_outliers(case, inputs, outcome),
        )
    return Verdict(kind[_check_two_elements_in_python(case, inputs, outcome)], outliers=outliers)


def _compute_verdict(case, inputs, outcome):
    get_lax_outcome = functools.cache(
        lambda: execution.run_with_lax(case, inputs, is_timed=_may_be_an_outlier(outcome, inputs))
    )
    if outcome.error:
        if any(text in str(outcome.error) for text in _DOCUMENTED_ERRORS):
            return Verdict("rejected as documented")
        is_same_in_lax = (
            type(get_lax_outcome().error) is type(outcome.error)
            and str(get_lax_outcome().error)[:40] == str(outcome.error)[:40]
        )
        return Verdict("rejected by lax too" if is_same_in_lax else "error", summarize_error(outcome.error))
    if case.tuning or generator.needs_python(case):
        return _compare_with_python(case, inputs, outcome, get_lax_outcome)
    return _compare_with_lax(case, inputs, outcome, get_lax_outcome())


def _get_coverage_labels(case):
    """Return the labels of `case` for the coverage summary."""
    entry_point = "install" if case.installed else "optimize" if case.written_in_lax else "operations"
    size = "tiny" if case.tuning else f"up to {10 ** len(str(max(case.batch_size - 1, 1)))} batch elements"
    applied = {s.operation for s in iterate_statements(case.body) if not isinstance(s, Block)}
    return f"({entry_point})", f"({size})", *sorted(applied)


def check(case):
    if isinstance(case, histories.History):
        return histories.check(case)
    with (
        jax.enable_x64(case.x64),
        jax.threefry_partitionable(case.partitionable),
        jax.enable_checks(bool(case.tuning) and case.data_seed % 3 == 0),  # they are slow
        np.errstate(all="ignore"),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),  # progress bars
    ):
        inputs = layers.draw_inputs(case)
        outcome = execution.run_with_stagedflow(case, inputs)
        verdict = _compute_verdict(case, inputs, outcome)
    return Verdict(verdict.kind, verdict.detail, (*outcome.passes, *_get_coverage_labels(case)), verdict.outliers)
