"""Calls of LAPACK, which takes every argument by address."""

from collections.abc import Sequence

from stagedflow._compiler.codegen.arrays import Array, MemRef, SplatArray
from stagedflow._compiler.codegen.emitter import KernelEmitter, Rule
from stagedflow._compiler.errors import UnsupportedError
from stagedflow._compiler.loops.ir import LibraryCall
from stagedflow._compiler.tensor.ir import Op
from stagedflow._compiler.tensor.operations import LAPACK_CALL
from stagedflow._cost import lapack


def _emit_lapack_call(emitter: KernelEmitter, op: Op) -> Sequence[Array]:
    if any(emitter[x].is_varying for x in op.operands) or emitter.lanes.mask is not None:
        raise UnsupportedError("LAPACK cannot run in SIMD lanes")
    views: list[MemRef] = []
    for value in op.operands:
        source = emitter[value]
        views.append(emitter.allocate(value.shape, value.dtype, False))
        if not isinstance(source, SplatArray) or source.is_initialized:
            emitter.emit_copy(views[-1], source)
    terms = tuple(zip(lapack.TERMS, op.attributes["work"], strict=True))
    routine = bytes(op.attributes["routine"]).decode()
    emitter.builder.emit_library_call(LibraryCall(routine, tuple(view.buffer for view in views), terms))
    return [views[i].create_next_version() for i in op.attributes["written"]]


RULES: dict[str, Rule] = {LAPACK_CALL: _emit_lapack_call}
