"""Runs kernels with every operand, result and scratch buffer adjacent to an inaccessible page.

Each kernel runs twice, with the guard page after each buffer and then before it. A segfault terminates the process.
"""

import ctypes
import functools
import mmap
from unittest import mock

import jax
import numpy as np

from stagedflow._compiler.cpu import custom_call, jit, loader

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)


def _copy_between_guard_pages(x, at_end):
    """Return a copy of the bytes of `x` that is adjacent to one of two inaccessible pages."""
    page, padded_size = mmap.PAGESIZE, -(-x.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    mapping = np.frombuffer(mmap.mmap(-1, padded_size + 2 * page), np.uint8)
    assert _mprotect(mapping.ctypes.data, page, 0) == _mprotect(mapping.ctypes.data + page + padded_size, page, 0) == 0
    copy = mapping[page + at_end * (padded_size - x.nbytes) :][: x.nbytes]
    copy[...] = np.frombuffer(x.tobytes(), np.uint8)
    return copy


def _run_guarded(kernel, types, aliases, *operands):
    """Uninitialized memory is poisoned with 0xFF bytes, which read as NaN or -1."""
    engine, create_poison, runs = jit.load_object(kernel.code), lambda size: np.full(size, 255, np.uint8), []
    for at_end in (True, False):
        inputs = [_copy_between_guard_pages(np.asarray(x), at_end) for x in operands]
        outputs = [_copy_between_guard_pages(create_poison(y.size * y.dtype.itemsize), at_end) for y in types]
        for operand, result in aliases:
            outputs[result] = inputs[operand]
        scratch = _copy_between_guard_pages(create_poison(kernel.scratch_bytes), at_end)
        pointers = np.array([x.ctypes.data for x in (*inputs, *outputs)], np.uint64)
        for chunk in range(kernel.chunks):
            _Entry(engine.get_function_address(loader.ENTRY))(pointers.ctypes.data, scratch.ctypes.data, chunk)
        for i, (copy, x) in enumerate(zip(inputs, operands, strict=True)):
            assert i in dict(aliases) or copy.tobytes() == np.asarray(x).tobytes(), f"operand {i} was overwritten"
        runs.append(
            [np.frombuffer(data.tobytes(), y.dtype).reshape(y.shape) for data, y in zip(outputs, types, strict=True)]
        )
    assert all(a.tobytes() == b.tobytes() for a, b in zip(*runs, strict=True)), (
        "the results depend on the addresses of the buffers"
    )
    return runs[0]


def use_guard_pages():
    """Return a context in which each kernel call is lowered to a callback that runs it between guard pages."""

    def bind_call(kernel, operands, results, aliases=()):
        return jax.pure_callback(functools.partial(_run_guarded, kernel, results, aliases), list(results), *operands)

    return mock.patch.object(custom_call, "bind_call", bind_call)
