"""Emits code once as a pure function and calls it, so that a kernel stays quick to compile."""

from collections.abc import Callable

from stagedflow._compiler.codegen.emitter import KernelEmitter
from stagedflow._compiler.loops.builder import IRBuilder
from stagedflow._compiler.loops.ir import Operand, Operands


def emit_subroutine_call(
    emitter: KernelEmitter, name: str, args: Operands, emit_body: Callable[[KernelEmitter, Operands], Operands]
) -> Operands:
    """`emit_body(emitter, parameters)` must emit the same code wherever `name` and the widths of `args` are equal."""
    module, width = emitter.builder.module, max(x.width for x in args)
    if (function := module.functions.get(symbol := f"{name}.{width}")) is None:
        builder = IRBuilder(module, is_pure_function=True)
        callee = KernelEmitter(builder, emitter.target, emitter.rules, emitter.lanes)
        callee.in_math_function = True
        parameters = [Operand(f"%x{i}", x.dtype, x.width) for i, x in enumerate(args)]
        results = [builder.emit_splat(y, width) for y in emit_body(callee, parameters)]
        assert not callee.scratch.size_bytes, "a pure function has no scratch memory"
        function = builder.finish_function(symbol, {}, parameters, results)
    return emitter.builder.emit_call(function, args)
