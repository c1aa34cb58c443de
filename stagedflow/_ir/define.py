"""`define`, which creates a higher-order primitive from a reference expansion and registers its rules."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

from jax import Array

from stagedflow._compat import calls, jaxprs, tables
from stagedflow._compat.avals import ShapedArray, get_array_type, typeof
from stagedflow._compat.effects import get_used_axis_names
from stagedflow._compat.jaxprs import Eqn, Jaxpr, Value
from stagedflow._compat.lowering import Target, register_target_lowering
from stagedflow._compat.runtime import weak_cache
from stagedflow._compat.tables import Rule
from stagedflow._compat.transforms import AxisData, Batched, Dims
from stagedflow._ir import region, sites, traits, values, walk
from stagedflow._ir.batch import Batch
from stagedflow._ir.checks import check_arrays, check_types
from stagedflow._ir.definition import Call, Definition, get_untransformed_call
from stagedflow._ir.executables import run_eagerly
from stagedflow._staging import names

PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def _batch_call(
    default: Rule, axis: AxisData, args: Sequence[Array], dims: Dims, *, call_jaxpr: Jaxpr, call: Call
) -> Batched:
    """Apply the author's vmap rule, or else one that preserves the definition's other rules."""
    definition, const_count = call.definition, call.num_consts
    is_batched = any(dim is not None for dim in dims)
    if not is_batched and axis.name not in get_used_axis_names(call_jaxpr):
        outputs = definition.primitive.bind(*args, call_jaxpr=call_jaxpr, call=call)
        return outputs, [None] * len(outputs)
    normalized = Batch.from_dims(axis, args[const_count:], dims[const_count:]) if call_jaxpr is call.jaxpr else None
    if normalized is None or any(dim is not None for dim in dims[:const_count]):
        return default(axis, args, dims, call_jaxpr=call_jaxpr, call=call)
    batch, moved = normalized
    results = definition.vmap and definition.vmap(batch, *moved, **call.params)
    if results is not None:
        results = check_arrays(subject := f"{definition.name}: the vmap rule", results)
        avals, ranks = list(map(get_array_type, call_jaxpr.out_avals)), dict(enumerate(typeof(y).ndim for y in results))
        is_output_batched = [ranks.get(i) != aval.ndim for i, aval in enumerate(avals)]
        pairs = zip(avals, is_output_batched, strict=True)
        expected = [ShapedArray((batch.size, *aval.shape), aval.dtype) if flag else aval for aval, flag in pairs]
        check_types(subject, list(map(typeof, results)), expected)
        return results, [0 if flag else None for flag in is_output_batched]
    if definition.jvp is None and not isinstance(definition.lowering, Mapping):
        return default(axis, args, dims, call_jaxpr=call_jaxpr, call=call)
    outputs = _bind_with_batched_rules(call, batch, args[:const_count], moved)
    return outputs, [0] * len(outputs)


def _bind_with_batched_rules(call: Call, batch: Batch, consts: Sequence[Array], args: Sequence[Array]) -> list[Array]:
    """Bind a batched call that preserves the platform lowerings and the jvp rule.

    JAX's vmap of a staged `custom_jvp` assumes that the rule has the same batch axes as the function.
    """
    definition, count = call.definition, len(args)
    operand_batch = batch.with_batched_flags([False] * len(consts) + list(batch.is_batched))

    def map_jaxpr(jaxpr: Jaxpr, *operands: Array) -> list[Array]:
        return operand_batch.map(functools.partial(jaxprs.run, jaxpr), *operands)

    def map_jvp(
        primals: Sequence[Array], tangents: Sequence[Array], **params: object
    ) -> tuple[list[Array], list[Array]]:
        def run_element(*inputs: Array) -> tuple[list[Array], list[Array]]:
            return definition.run_jvp(inputs[:count], inputs[count:], params, call.jaxpr.out_avals)

        return batch.with_batched_flags(batch.is_batched * 2).map(
            run_element, *primals[len(consts) :], *tangents[len(consts) :]
        )

    def map_lowering(target: Target, *operands: Array) -> list[Array]:
        return map_jaxpr(call.trace_lowering(target), *operands)

    operands = [*consts, *args]
    expanded = jaxprs.trace_closed(functools.partial(map_jaxpr, call.expanded), list(map(typeof, operands)))
    batched = dataclasses.replace(definition, vmap=None, jvp=map_jvp if definition.jvp else None)
    return batched.bind_expanded(expanded, (), operands, call.params, map_lowering if call.lowering else None)


def _prune_call(default: Rule, is_used: Sequence[bool], *rule_args: Eqn) -> tuple[list[bool], Eqn | None]:
    """The rules take all arguments and return all results, so dead code is not removed while they apply."""
    call = get_untransformed_call(eqn := rule_args[-1])
    has_rules = call is not None and call.definition.has_rules
    return ([True] * len(eqn.invars), eqn) if has_rules and any(is_used) else default(is_used, *rule_args)


def _discharge_call(default: Rule, *args: object, call_jaxpr: Jaxpr, call: Call) -> object:
    """JAX cannot discharge Refs under a `custom_jvp`. Discharge follows autodiff, so the jvp rule can be dropped."""

    def inline_custom_jvp(eqn: Eqn, inputs: list[Array]) -> list[Array] | None:
        body = traits.get_callee(eqn) if traits.get_name(eqn) == "custom_jvp_call" else None
        return None if body is None else jaxprs.run(body, *inputs)

    if call.definition.jvp is not None:
        call_jaxpr = call.expanded if call_jaxpr is call.jaxpr else walk.rewrite_jaxpr(call_jaxpr, inline_custom_jvp)
    return default(*args, call_jaxpr=call_jaxpr, call=call)


def _expand_high_types(default: Rule, *args: Value, call_jaxpr: Jaxpr, call: Call) -> object:
    """JAX expands its high-level primitives before it lowers. That preserves semantics, so the rules still apply."""
    if call_jaxpr is not call.jaxpr or any(aval.is_high for aval in (*call_jaxpr.in_avals, *call_jaxpr.out_avals)):
        return default(*args, call_jaxpr=call_jaxpr, call=call)
    lowered = jaxprs.lower_types(call_jaxpr)
    return call.definition.primitive.bind(*args, call_jaxpr=lowered, call=dataclasses.replace(call, jaxpr=lowered))


@weak_cache
def _trace_expansion(call: Call, expansion: Rule) -> Jaxpr:
    def run_expansion(*args: Array) -> list[Array]:
        with sites.annotate_staged_equations():
            outputs = region.run_in_region(lambda: expansion(*args[call.num_consts :], **call.params))
        return list(map(values.cast_like, outputs, call.jaxpr.out_avals))

    return jaxprs.trace_closed(run_expansion, call.jaxpr.in_avals)


def transform_expansion(expansion: Rule, default: Rule, *args: object, call_jaxpr: Jaxpr, call: Call) -> object:
    """Apply the transformation rule `default` to `expansion(*arrays, **params)` instead of the reference expansion."""
    jaxpr = _trace_expansion(call, expansion) if call_jaxpr is call.jaxpr else call_jaxpr
    return default(*args, call_jaxpr=jaxpr, call=call)


def _lower_call(target: Target, *args: Value, call_jaxpr: Jaxpr, call: Call) -> list[Array]:
    return region.bind_region(call.get_lowered_jaxpr(target, call_jaxpr), *args)


def define(
    name: str,
    expansion: Rule,
    *,
    vmap: Rule | None = None,
    jvp: Rule | None = None,
    lowering: Rule | Mapping[str, Rule] | None = None,
    rewrite: Rule | None = None,
) -> Definition:
    """Define a primitive by its expansion into other operations.

    Every transformation uses the expansion unless a rule overrides it. `vmap`, `rewrite` and a `lowering` function may
    return None to fall back to the expansion.

    Args:
        name: The name of the primitive.
        expansion: `expansion(*arrays, **params)` returns a list of arrays.
        vmap: `vmap(batch, *arrays, **params)` returns the results, each either unbatched or batched on axis 0.
        jvp: `jvp(arrays, tangents, **params)` returns the results and their tangents.
        lowering: A mapping from platform to another expansion, or a function `(target, *arrays, **params)`.
        rewrite: `rewrite(target, jaxpr)` returns a jaxpr to lower instead of the transformed `jaxpr`.

    Returns:
        A callable that takes arrays by position and parameters by keyword, and returns a list of arrays.
    """
    if not isinstance(name, str):
        raise TypeError(f"define: name must be a string, but it is of type {type(name).__name__}.")
    platform_rules = lowering if isinstance(lowering, Mapping) else {}
    rules = {"vmap": vmap, "jvp": jvp, "rewrite": rewrite, "lowering": None if lowering is platform_rules else lowering}
    names.require_callable("define", expansion=expansion, **{role: f for role, f in rules.items() if f is not None})
    for platform, rule in platform_rules.items():
        names.require_callable("define", **{f"lowering[{platform!r}]": rule})
        if platform not in PLATFORMS:
            raise ValueError(f"define: lowering names the platform {platform!r}, but the platforms are {PLATFORMS}.")
    primitive = calls.create_call_primitive(name)
    primitive.def_impl(functools.partial(run_eagerly, primitive))
    vars(primitive)["to_lojax"] = functools.partial(_expand_high_types, primitive.to_lojax)
    tables.override_rule(primitive, "vmap", _batch_call)
    tables.override_rule(primitive, "dce", _prune_call)
    tables.override_rule(primitive, "discharge", _discharge_call)
    register_target_lowering(primitive, _lower_call)
    return Definition(primitive, expansion, vmap, jvp, lowering, rewrite)
