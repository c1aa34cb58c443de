"""Primitives for the operations of the tensor IR that StableHLO lacks, and that have attributes."""

from collections.abc import Sequence

import jax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from stagedflow._compiler.frontend.stablehlo_import import CUSTOM_OPERATION_PREFIX
from stagedflow._compiler.tensor.ir import Shape

_operation_p = Primitive("stagedflow_operation")
_operation_p.multiple_results = True
_operation_p.def_abstract_eval(lambda *operands, name, types, attributes: types)


def emit_custom_call(
    ctx: mlir.LoweringRuleContext,
    *operands: ir.Value,
    name: str,
    attributes: Sequence[tuple[str, Shape]] = (),
    **_: object,
) -> Sequence[ir.Value]:
    types = [ir.RankedTensorType.get(aval.shape, mlir.dtype_to_ir_type(aval.dtype)) for aval in ctx.avals_out]
    call = stablehlo.CustomCallOp(types, operands, CUSTOM_OPERATION_PREFIX + name)
    for key, integers in attributes:
        call.attributes[CUSTOM_OPERATION_PREFIX + key] = ir.DenseI64ArrayAttr.get(list(integers))
    return list(call.results)


mlir.register_lowering(_operation_p, emit_custom_call)


def bind_operation(
    name: str, operands: Sequence[jax.Array], types: Sequence[ShapedArray], **attributes: Shape
) -> list[jax.Array]:
    return _operation_p.bind(*operands, name=name, types=tuple(types), attributes=tuple(attributes.items()))
