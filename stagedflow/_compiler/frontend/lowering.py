"""From the jaxpr of one batch element to the tensor IR. JAX's rules lower all but a few primitives."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.random import threefry2x32_p
from jax.interpreters import mlir

from stagedflow._compat import samplers
from stagedflow._compat.jaxprs import Jaxpr
from stagedflow._compat.lowering import create_lowering_rule, lower_to_stablehlo
from stagedflow._compat.parameters import find_unknown_parameters
from stagedflow._compat.tables import Rule
from stagedflow._compiler import dump
from stagedflow._compiler.errors import UnsupportedError
from stagedflow._compiler.frontend import runtime_errors
from stagedflow._compiler.frontend.library.custom_operations import emit_custom_call
from stagedflow._compiler.frontend.library.jacobi import VECTORS_PLACEHOLDER
from stagedflow._compiler.frontend.library.replacements import GPU_REPLACEMENTS, REPLACEMENTS
from stagedflow._compiler.frontend.library.scalars import fma_p
from stagedflow._compiler.frontend.stablehlo_import import import_module
from stagedflow._compiler.tensor.ir import Block
from stagedflow._ir import values
from stagedflow._ir.scan_as_while import lower_scan
from stagedflow._ir.views import Scan

_threefry_p = Primitive("threefry")
_threefry_p.multiple_results = True
_threefry_p.def_abstract_eval(lambda *operands: operands[:2])


def _lower_scan(*operands: jax.Array, **params: object) -> list[jax.Array]:
    try:
        return lower_scan(Scan.from_params(operands, params))
    except OverflowError as error:
        raise NotImplementedError(str(error)) from None


_RULES: dict[Primitive, Callable[..., object]] = {
    values.undefined_p: partial(emit_custom_call, name="undefined"),
    _threefry_p: partial(emit_custom_call, name="threefry"),
    threefry2x32_p: create_lowering_rule(
        threefry2x32_p, lambda *operands: _threefry_p.bind(*jnp.broadcast_arrays(*operands))
    ),
    runtime_errors.fail_p: partial(emit_custom_call, name="fail"),
    fma_p: partial(emit_custom_call, name="fma"),
    lax.erf_p: partial(emit_custom_call, name="erf"),
    lax.scan_p: create_lowering_rule(lax.scan_p, _lower_scan),
    **{
        primitive: create_lowering_rule(primitive, f)
        for primitive, f in {**REPLACEMENTS, **samplers.EXPANSIONS}.items()
    },
}


def _lower_if_known(
    primitive: Primitive, rule: Rule, ctx: mlir.LoweringRuleContext, *operands: ir.Value, **params: object
) -> object:
    """JAX's own rules bind primitives too, and `supported_primitives` has not seen those equations."""
    if unknown := find_unknown_parameters(primitive, params):
        raise NotImplementedError(f"{primitive} has an unknown parameter, {min(unknown)}")
    return rule(ctx, *operands, **params)


_CHECKED_RULES = {primitive: partial(_lower_if_known, primitive, rule) for primitive, rule in _RULES.items()}
_CHECKED_GPU_RULES = _CHECKED_RULES | {
    primitive: partial(_lower_if_known, primitive, create_lowering_rule(primitive, f))
    for primitive, f in GPU_REPLACEMENTS.items()
}


def lower_to_tensor_ir(jaxpr: Jaxpr, is_for_gpu: bool = False) -> Block:
    errors = runtime_errors.find_error_callbacks(jaxpr)
    callbacks = {
        eqn.primitive: create_lowering_rule(eqn.primitive, runtime_errors.create_callback_replacement(errors))
        for eqn in errors[:1]
    }
    try:
        # The user's dots already have their precision. Those of the library must not be rounded to TF32.
        with jax.default_matmul_precision("highest"):
            module = lower_to_stablehlo(jaxpr, (_CHECKED_GPU_RULES if is_for_gpu else _CHECKED_RULES) | callbacks)
    except NotImplementedError as error:
        raise UnsupportedError(f"one of its operations has no form in a kernel ({error})") from None
    dump.write_stage("stablehlo.mlir", lambda: str(module.operation.get_asm(enable_debug_info=True)))
    program = import_module(module)
    if any(op.name == VECTORS_PLACEHOLDER for op in program.walk()):
        raise UnsupportedError("it uses the vectors of an eigh or an svd, and a kernel cannot match cuSOLVER's signs")
    return program
