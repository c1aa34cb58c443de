"""Runs a function in a kernel, whatever the cost model would select."""

import contextlib
import contextvars
from unittest import mock

import jax
import numpy as np

from stagedflow._compat import jaxprs
from stagedflow._compat.transforms import create_unnamed_axis
from stagedflow._compiler import dump
from stagedflow._compiler.codegen import reduction_tiling
from stagedflow._compiler.cpu.backend import CpuBackend
from stagedflow._compiler.cpu.jit import create_target_machine
from stagedflow._compiler.kernel import Kernel, create_program, get_buffer_batch_axes
from stagedflow._compiler.llvm.emission import emit_module
from stagedflow._compiler.llvm.optimizer import optimize_module
from stagedflow._compiler.loops import parallelization
from stagedflow._compiler.schedule.candidates import find_aliases
from stagedflow._compiler.schedule.schedule import Grid, Layout, Schedule
from stagedflow._compiler.tensor import layout_assignment, scatter_fusion
from stagedflow._ir.batched_program import BatchedProgram
from tests.kernels import gpu_form

_cpu_thread_count = contextvars.ContextVar("cpu_thread_count", default=1)


@contextlib.contextmanager
def use_test_settings():
    """Run the verifiers, and fuse scatters and pack panels for arrays as small as those of tests."""
    with (
        mock.patch.object(dump, "should_verify", lambda: True),
        mock.patch.object(scatter_fusion, "_MIN_RATIO_FOR_FIVE_PASSES", 32),
        mock.patch.object(layout_assignment, "_MIN_PANELED_BYTES", 0),
    ):
        yield


@contextlib.contextmanager
def use_cpu_threads(thread_count):
    """Divide every parallel loop of an unbatched kernel among `thread_count` threads, however short it is."""
    token = _cpu_thread_count.set(thread_count)
    try:
        with (
            mock.patch.multiple(
                parallelization,
                MIN_CYCLES_PER_THREAD=1e-3,
                _CYCLES_PER_CHUNK=1e-6,
                MIN_TOTAL_CYCLES=0,
                _MAX_TIME_RATIO=2,
            ),
            mock.patch.object(reduction_tiling, "_MIN_PARALLEL_TERMS", 0),
        ):
            yield
    finally:
        _cpu_thread_count.reset(token)


def create_kernel(function, args, in_axes=0, width=16, is_batch_minor=False, processor=None):
    """Return the kernel and the tree of its results. `width` is capped at the batch size."""
    in_axes = in_axes if isinstance(in_axes, tuple | list) else [in_axes] * len(args)
    batch_size = next((len(x) for x, axis in zip(args, in_axes, strict=True) if axis is not None), None)
    avals = [
        aval if axis is None else jax.core.ShapedArray(aval.shape[1:], aval.dtype)
        for aval, axis in zip(map(jax.typeof, args), in_axes, strict=True)
    ]
    trees = []

    def call_flattened(*args):
        leaves, tree = jax.tree.flatten(function(*args))
        trees.append(tree)
        return leaves

    source = BatchedProgram.create_unbatched(jaxprs.trace_closed(call_flattened, avals))
    if batch_size is not None:
        source = source.add_vmap(create_unnamed_axis(batch_size), in_axes, [0] * len(source.results))
    batched_layout = Layout(minor=(0,)) if is_batch_minor else Layout(major=(0,))
    layouts = tuple(batched_layout if 0 in axes else Layout() for axes in get_buffer_batch_axes(source))
    program, grid = create_program(source.jaxpr), Grid(source.sizes, 0, min(width, batch_size or 1))
    thread_count = 1 if source.sizes else _cpu_thread_count.get()
    schedule = Schedule(grid, layouts, tuple(find_aliases(program, grid, layouts)), max_cpu_threads=thread_count)
    return Kernel(source, program, schedule, CpuBackend(processor)), trees[0]


def in_kernel(function, in_axes=0, width=16, is_batch_minor=False, processor=None):
    """Like `jax.jit(jax.vmap(function, in_axes))` with axes of 0 or None. If all are None, like `jax.jit(function)`."""

    @jax.jit
    @use_test_settings()
    def run(*args):
        kernel, tree = create_kernel(function, args, in_axes, width, is_batch_minor, processor)
        if jax.default_backend() == "gpu" and isinstance(kernel.backend, CpuBackend):
            kernel = gpu_form.convert_kernel(kernel, "blocks" if width % 2 else "threads")
        _ = kernel.code  # generates the code while the verifiers are on
        source = kernel.source
        avals = [aval.update(shape=(*source.sizes, *aval.shape), sharding=None) for aval in source.jaxpr.out_avals]
        return jax.tree.unflatten(tree, kernel.bind(args, avals))

    return run


def compile_to_assembly(kernel):
    """Compile for the kernel's target processor, which need not be the host."""
    machine, text = create_target_machine(kernel.backend.processor), emit_module(kernel.code.module)
    return machine.emit_assembly(optimize_module(text.replace("internal void @tile", "void @tile"), machine))


def assert_same(actual, expected, rtol=0.0):
    """Assert equal structures, types and values. If `rtol` is 0, the signs of zeros must match too."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for i, (a, b) in enumerate(zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)):
        assert (a.shape, a.dtype) == (b.shape, b.dtype), f"result {i}"
        if jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        a, b = (np.asarray(x, np.float32 if x.dtype.kind == "V" else None) for x in (a, b))
        if a.dtype.kind not in "fc":
            np.testing.assert_array_equal(a, b, f"result {i}")
            continue
        scale = np.abs(b[np.isfinite(b)]).max(initial=0)
        np.testing.assert_allclose(a, b, rtol, rtol * scale, err_msg=f"result {i}")
        if not rtol and a.dtype.kind == "f":
            np.testing.assert_array_equal(np.signbit(a)[a == 0], np.signbit(b)[a == 0], f"result {i}")
