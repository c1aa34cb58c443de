"""Compare kernels of random programs with XLA on a CPU. They run on a GPU if there is one, else between guard pages."""

import contextlib
import dataclasses
from unittest import mock

import jax
import numpy as np
from jax import lax
from jax.extend.core import jaxpr_as_fun

from stagedflow._compiler.errors import UnsupportedError
from tests.campaign import Verdict
from tests.fuzz.programs import draw_operands, generate, trace_case
from tests.kernels import gpu_form, guard_pages, helpers

__all__ = ["check", "describe", "generate", "generate_reductions"]

# The reference rounds 16-bit floats wherever the program says so, and runs too briefly to amortize LLVM's optimizer.
_REFERENCE_OPTIONS = {"xla_allow_excess_precision": False, "xla_backend_optimization_level": 0}


def _run_in_xla(f, in_axes, args):
    """Run the batch elements sequentially, so that the reference depends on no batching rule."""

    def run(*args):
        run_element = lambda rows: f(*(x if row is None else row for x, row in zip(args, rows, strict=True)))
        return lax.map(run_element, [None if axis is None else x for x, axis in zip(args, in_axes, strict=True)])

    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(run if 0 in in_axes else f, compiler_options=_REFERENCE_OPTIONS)(*args)


def _describe_difference(actual, expected):
    for i, (a, b) in enumerate(zip(map(np.asarray, actual), map(np.asarray, expected), strict=True)):
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return f"result {i} is {a.dtype}{a.shape}, not {b.dtype}{b.shape}"
        if (is_mismatch := (a != b) & ((a == a) | (b == b))).any():
            indices = np.argwhere(is_mismatch)[:3].tolist()
            values = f"{a[is_mismatch][:3]} for {b[is_mismatch][:3]}"
            return f"result {i}, {b.dtype}{b.shape}, has {values} at {indices}, of {is_mismatch.sum()}"
    return None


@contextlib.contextmanager
def enable_x64_globally():
    """Enable 64-bit types in all threads, because guarded kernels run in a callback."""
    previous = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    try:
        yield
    finally:
        jax.config.update("jax_enable_x64", previous)


@contextlib.contextmanager
def use_gpu_form(form, seed):
    def create_kernel(*args, create_cpu_kernel=helpers.create_kernel):
        kernel, tree = create_cpu_kernel(*args)
        return gpu_form.convert_kernel(kernel, form), tree

    with mock.patch.object(helpers, "create_kernel", create_kernel), gpu_form.emulate(8, is_reversed=seed % 2):
        yield


@enable_x64_globally()
def check(case):
    (jaxpr, statement_names), args = trace_case(case), draw_operands(case)
    f, coverage = jaxpr_as_fun(jaxpr), tuple(sorted(set(statement_names.values())))
    try:
        with contextlib.ExitStack() as stack:
            # One in eight runs without guard pages, on XLA's thread pool.
            if jax.default_backend() == "cpu" and case.seed % 8 != 0:
                stack.enter_context(guard_pages.use_guard_pages())
            if jax.default_backend() == "cpu" and case.gpu_form is not None:
                stack.enter_context(use_gpu_form(case.gpu_form, case.seed))
                coverage += (f"(GPU {case.gpu_form})",)
            elif 0 not in case.in_axes and case.seed % 3 != 0:
                stack.enter_context(helpers.use_cpu_threads(1 + case.seed % 3))
                coverage += ("(CPU threads)",)
            actual = jax.block_until_ready(helpers.in_kernel(f, case.in_axes, case.width, case.is_batch_minor)(*args))
    except UnsupportedError as reason:
        return Verdict("no kernel", str(reason))
    difference = _describe_difference(actual, _run_in_xla(f, case.in_axes, args))
    return Verdict("wrong value", f"{difference} {coverage}") if difference else Verdict("agrees", "", coverage)


@enable_x64_globally()
def generate_reductions(case):
    return [dataclasses.replace(case, skipped=case.skipped | {path}) for path in trace_case(case)[1]]


@enable_x64_globally()
def describe(case):
    jaxpr, statement_names = trace_case(case)
    return f"{case}\n{statement_names}\n{jaxpr}"
