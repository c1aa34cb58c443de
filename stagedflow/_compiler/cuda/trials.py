"""Runs a few steps of each candidate kernel and of XLA's loop on the user's GPU, and selects by the outcome."""

import contextlib
import dataclasses
import hashlib
import json
import math
import os
import re
import time
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import Array
from jax.core import ShapedArray

from stagedflow._cache.bounded_cache import BoundedCache
from stagedflow._compat import persistent_cache
from stagedflow._compat.properties import cached_property
from stagedflow._compiler.cuda import devices
from stagedflow._compiler.cuda.trial_programs import (
    create_batched_function,
    generate_argument,
    get_batched_types,
    shorten_program,
)
from stagedflow._compiler.errors import SlowKernelError
from stagedflow._compiler.frontend.runtime_errors import find_error_callbacks
from stagedflow._compiler.kernel import Kernel, create_program
from stagedflow._compiler.llvm.emission import emit_module
from stagedflow._compiler.schedule.cost import estimate_kernel_seconds
from stagedflow._ir import array_sizes
from stagedflow._ir.batched_program import BatchedProgram

# A trial that would exceed these is not run.
_MAX_ARRAY_BYTES, _MAX_ESTIMATED_SECONDS = 256 << 20, 0.05
_TIMING_COUNT = 5
# A tie goes to XLA.
_MIN_SPEEDUP = 1.1
# A result may differ from XLA's by this relative error, and by a multiple of the effect of noise in the arguments.
_TOLERANCE, _SENSITIVITY_FACTOR = 2e-3, 5
_DETERMINISTIC_FLAG = re.compile(r"--xla_gpu_((exclude_non)?deterministic_ops(?!=(false|0))|autotune_level=0)")

# The index of the fastest kernel, or the reason why XLA's loop runs.
_Verdict = int | str
_verdicts = BoundedCache[_Verdict]("stagedflow GPU verdicts", 1024)
_Function = Callable[..., Sequence[Array]]


def _get_operand_types(program: BatchedProgram) -> list[ShapedArray]:
    return get_batched_types(program.jaxpr.in_avals, program.operands, program.sizes)


def _get_result_types(program: BatchedProgram) -> list[ShapedArray]:
    return get_batched_types(program.jaxpr.out_avals, program.results, program.sizes)


def _generate_arguments(program: BatchedProgram, device: jax.Device, noise: float = 0) -> list[Array]:
    return jax.device_put([generate_argument(x, i, noise) for i, x in enumerate(_get_operand_types(program))], device)


def measure_seconds(function: _Function, args: Sequence[Array]) -> float:
    def time_call() -> float:
        start = time.perf_counter()
        jax.block_until_ready(function(*args))
        return time.perf_counter() - start

    return min(time_call() for _ in range(_TIMING_COUNT))


def _fetch_results(function: _Function, args: Sequence[Array]) -> list[np.ndarray]:
    is_key = lambda y: jax.dtypes.issubdtype(y.dtype, jax.dtypes.prng_key)
    results = [np.asarray(jax.random.key_data(y) if is_key(y) else y) for y in function(*args)]
    return [y.astype(np.complex128 if y.dtype.kind == "c" else np.float64) for y in results]


@np.errstate(all="ignore")
def _measure_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the mean relative error. It is at most 1 for each element, and 0 where neither value is finite."""
    scale = np.abs(expected[np.isfinite(expected)]).sum() / max(1, expected.size)
    errors = np.fmin(np.abs(actual - expected) / (np.abs(expected) + scale + np.finfo(np.float32).tiny), 1)
    return float(errors[np.isfinite(actual) | np.isfinite(expected)].sum() / max(1, expected.size))


@dataclasses.dataclass(frozen=True)
class _Reference:
    """What XLA computes for a shortened program."""

    program: BatchedProgram
    device: jax.Device

    @cached_property
    def args(self) -> list[Array]:
        return _generate_arguments(self.program, self.device)

    @cached_property
    def function(self) -> _Function:
        return jax.jit(create_batched_function(self.program))

    def agrees_with(self, function: _Function) -> bool:
        actual, expected = _fetch_results(function, self.args), _fetch_results(self.function, self.args)
        errors = np.array(list(map(_measure_error, actual, expected)))
        if (errors <= _TOLERANCE).all():
            return True
        perturbed = _fetch_results(self.function, _generate_arguments(self.program, self.device, _TOLERANCE))
        sensitivities = np.array(list(map(_measure_error, perturbed, expected)))
        return bool((errors <= _TOLERANCE + _SENSITIVITY_FACTOR * sensitivities).all())


def _run_trial(kernels: Sequence[Kernel], baseline: BatchedProgram, device: jax.Device) -> _Verdict | None:
    """A measured time is scaled to the whole program by the ratio of the two estimates."""
    estimate_xla_seconds = kernels[0].backend.cost_model.estimate_xla_seconds
    references = {x: _Reference(shorten_program(x), device) for x in {baseline, *(kernel.source for kernel in kernels)}}
    for program in (reference.program for reference in references.values()):
        byte_count = sum(map(array_sizes.count_bytes, (*_get_operand_types(program), *_get_result_types(program))))
        if byte_count > _MAX_ARRAY_BYTES or estimate_xla_seconds(program) > _MAX_ESTIMATED_SECONDS:
            return None
    call_seconds = measure_seconds(jax.jit(lambda x: [-x]), [jax.device_put(np.float32(0), device)])
    measure = lambda function, args: max(measure_seconds(function, args) - call_seconds, call_seconds / 10)
    xla = references[baseline]
    xla_seconds = measure(xla.function, xla.args) * estimate_xla_seconds(baseline) / estimate_xla_seconds(xla.program)
    times, reason = [math.inf] * len(kernels), ""
    for i, kernel in enumerate(kernels):
        reference = references[kernel.source]
        short = dataclasses.replace(
            kernel, source=reference.program, program=create_program(reference.program.jaxpr, is_for_gpu=True)
        )
        function = jax.jit(lambda *args, short=short: short.bind(args, _get_result_types(short.source)))
        try:
            if not reference.agrees_with(function):
                raise ArithmeticError("its result differs from XLA's")
            times[i] = (
                measure(function, reference.args) * estimate_kernel_seconds(kernel) / estimate_kernel_seconds(short)
            )
        except Exception as error:
            reason = f"a trial of its kernel failed on {device.device_kind} ({type(error).__name__}: {error})"
    if _MIN_SPEEDUP * min(times) < xla_seconds:
        return times.index(min(times))
    is_timed = math.isfinite(min(times))
    return (
        f"in a trial its kernel took {min(times) / xla_seconds:.2g} times as long as XLA's loop" if is_timed else reason
    )


def _compute_key(kernels: Sequence[Kernel], baseline: BatchedProgram, device: jax.Device) -> str:
    parts = [device.device_kind, device.client.platform_version, jax.__version__, os.environ.get("XLA_FLAGS", "")]
    parts += [str(baseline.sizes), *(f"{kernel.schedule}{emit_module(kernel.code.module)}" for kernel in kernels)]
    return f"stagedflow_verdict-{hashlib.sha256(json.dumps(parts).encode()).hexdigest()}"


def select_kernel(kernels: Sequence[Kernel], baseline: BatchedProgram) -> Kernel | None:
    """Return None if no trial can be run. Raises `SlowKernelError` if no kernel both agrees and is faster."""
    # Every process of a job, and every deterministic run, must select alike. Generated arguments may raise an error.
    if (
        jax.process_count() > 1
        or _DETERMINISTIC_FLAG.search(os.environ.get("XLA_FLAGS", ""))
        or find_error_callbacks(baseline.jaxpr)
    ):
        return None
    device = devices.select_used_device(devices.list_devices())
    key = _compute_key(kernels, baseline, device)

    def run_trial() -> _Verdict | None:
        # If XLA's own run fails, as when memory is short, nothing is known.
        with contextlib.suppress(jax.errors.JaxRuntimeError, ValueError):
            return _run_trial(kernels, baseline, device)
        return None

    if (verdict := _verdicts.get(key)) is None and (stored := persistent_cache.read_entry(key, device)) is not None:
        verdict = json.loads(stored)
    elif verdict is None and (verdict := devices.call_in_thread(run_trial)) is not None:
        persistent_cache.write_entry(key, device, json.dumps(verdict).encode())
    if verdict is None:
        return None
    _verdicts.put(key, verdict)
    if isinstance(verdict, str):
        raise SlowKernelError(verdict)
    return kernels[verdict]
