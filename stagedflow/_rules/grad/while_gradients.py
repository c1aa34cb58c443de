"""Reverse mode through a while loop.

`grad` linearizes the loop itself, and saves checkpoints in the forward pass. Under `jax.checkpoint` or
`linear_transpose`, JAX has already built a loop of the tangents, which is transposed with the same backward pass.
"""

import functools
from collections.abc import Callable, Sequence
from typing import cast

import jax
import numpy as np
from jax import Array

from stagedflow._compat import jaxprs, proxies, transforms
from stagedflow._compat.avals import get_varying_axes, typeof
from stagedflow._compat.effects import get_external_effects, get_used_axis_names
from stagedflow._compat.jaxprs import Jaxpr, Params
from stagedflow._compat.proxies import Cotangent, Linearized
from stagedflow._compat.zeros import is_zero
from stagedflow._ir import traits, values, walk
from stagedflow._ir.dataflow import find_reached_carries, solve_fixed_point
from stagedflow._ir.forwarding import bind_forwarding
from stagedflow._ir.lists import filter_list, merge_lists, split_list
from stagedflow._ir.options import Options
from stagedflow._ir.region import call_in_region, run_in_region
from stagedflow._ir.views import While, as_arrays
from stagedflow._rules.grad import checkpoints, last_step, reversal
from stagedflow._rules.grad.effect_stripping import check_rematerializable, run_without_effects, strip_effects
from stagedflow._rules.grad.pair_selection import add_pair
from stagedflow._rules.grad.ref_discharge import bind_discharged

Mask = Sequence[bool]
FlatFunction = Callable[..., Sequence[Array]]


def _find_used_carries(jaxpr: Jaxpr, carry_count: int, used_outputs: Mask | bool = True) -> list[bool]:
    """Return which of the last `carry_count` inputs the `used_outputs` depend on."""
    return jaxprs.prune(jaxpr, used_outputs, keep_inputs=False)[1][len(jaxpr.invars) - carry_count :]


def _add_carry_dependencies(body: Jaxpr, carry_mask: Mask) -> list[bool]:
    """Extend `carry_mask` with the carries that it transitively depends on."""
    return solve_fixed_point(functools.partial(_find_used_carries, body, len(carry_mask)), carry_mask)


def _extract_pure_loop(loop: While, output_mask: Mask) -> tuple[While, list[bool]]:
    """Return `loop` without effects and with only the carries that its condition and `output_mask` need, and those."""
    cond, body = strip_effects(loop.cond), strip_effects(loop.body)
    cond_mask = _find_used_carries(cond, len(output_mask))
    live_mask = _add_carry_dependencies(body, [a or b for a, b in zip(output_mask, cond_mask, strict=True)])
    cond = jaxprs.prune(cond, True, [True] * len(loop.cond_consts) + live_mask)[0]
    body = jaxprs.prune(body, live_mask, [True] * len(loop.consts) + live_mask)[0]
    check_rematerializable(cond, body)
    return loop.replace(cond=cond, body=body, carry=filter_list(loop.carry, live_mask)), live_mask


def _rematerialize_vjp(function: FlatFunction, *primals: Array) -> Callable[[list[Array]], Sequence[Array]]:
    """Return `jax.vjp(function, *primals)[1]` without the effects of the forward pass. The backward pass keeps its."""
    trees = []

    def compute_residuals() -> list[Array]:
        leaves, tree = jax.tree.flatten(jax.vjp(function, *primals)[1])
        trees.append(tree)
        return leaves

    forward, consts = jaxprs.trace_flat(compute_residuals, [])
    return jax.tree.unflatten(trees[0], run_without_effects(forward, *consts))


def _restrict_function(function: FlatFunction, args: Sequence[Array], in_mask: Mask, out_mask: Mask) -> FlatFunction:
    """Return `function` from the inputs in `in_mask` to the outputs in `out_mask`. `args` has the other inputs."""
    return lambda *inputs: filter_list(
        function(*merge_lists(in_mask, inputs, filter_list(args, in_mask, False))), out_mask
    )


def _apply_forward_rules(body: Jaxpr, active_mask: Mask) -> Jaxpr:
    """Return `body` as JAX runs it under a gradient: the primal results of a custom rule replace its function's."""
    if not any(traits.get_name(eqn) in ("custom_jvp_call", "custom_vjp_call") for eqn in walk.walk(body)):
        return body
    run_body, all_outputs = functools.partial(jaxprs.run, body), [True] * len(body.outvars)

    def run_forward(*args: Array) -> Sequence[Array]:
        return jax.vjp(_restrict_function(run_body, args, active_mask, all_outputs), *filter_list(args, active_mask))[0]

    return jaxprs.prune(jaxprs.trace_closed(run_forward, body.in_avals), all_outputs)[0]


def _run_backward_pass(
    loop: While,
    forward_body: Jaxpr,
    active_mask: Mask,
    saved_mask: Mask | None,
    options: Options,
    residuals: Sequence[Array],
    cotangents: Sequence[Cotangent],
) -> list[Array | None]:
    """Return the cotangents of the constants and the initial carry, with None for those that are zero.

    `forward_body` is the body that the forward pass ran, and `active_mask` marks its inputs that have a cotangent.
    `residuals` is the trip count, and then any checkpoints of the carries in `saved_mask`. That is None for a loop that
    is linear in its active inputs, which is transposed instead of differentiated.
    """
    is_linear, create_pullback = saved_mask is None, jax.linear_transpose if saved_mask is None else _rematerialize_vjp
    const_mask, carry_mask = split_list(active_mask, len(loop.consts))
    used_mask = [flag and not is_zero(ct) for flag, ct in zip(carry_mask, cotangents, strict=True)]
    pure_body = strip_effects(loop.body)
    live_mask = [a and b for a, b in zip(_add_carry_dependencies(pure_body, used_mask), carry_mask, strict=True)]
    input_mask = [*const_mask, *live_mask]
    body = last_step.inline_calls(pure_body if is_linear else loop.body)
    # A loop or a callback must not get values that it did not have in the forward pass.
    weights = (
        body.invars[: len(const_mask)]
        if traits.is_speculatable(body) and not traits.has_custom_derivatives(body)
        else ()
    )
    barriers = {}
    if used_mask != live_mask:
        barriers = last_step.plan_barriers(body, used_mask, filter_list(body.invars, input_mask), weights)

    def compute_step_vjp(i: Array, trip_count: Array, *operands: Array) -> list[Array]:
        args, output_cts = split_list(operands, len(input_mask))
        if is_linear:  # transposition does not read the values of the tangents
            args = [values.zeros_like(x) if flag else x for x, flag in zip(args, active_mask, strict=True)]
        run_step = functools.partial(last_step.run_with_barriers, body, barriers, i == trip_count - 1)
        pullback = create_pullback(
            _restrict_function(run_step, args, input_mask, live_mask), *filter_list(args, input_mask)
        )
        const_cts, carry_cts = split_list(pullback(output_cts), sum(const_mask))
        return [*carry_cts, *const_cts]

    counter_aval, ct_avals = typeof(np.int32(0)), [aval.to_ct_aval() for aval in filter_list(body.out_avals, live_mask)]
    step_vjp = jaxprs.trace_closed(compute_step_vjp, [counter_aval, counter_aval, *body.in_avals, *ct_avals])
    if saved_mask is None:
        vjp_input_mask = _find_used_carries(step_vjp, len(live_mask) + len(ct_avals))
        saved_mask = _add_carry_dependencies(pure_body, vjp_input_mask[: len(live_mask)])
    available_mask = [True] * len(const_mask) + list(saved_mask)
    step = jaxprs.prune(strip_effects(forward_body), saved_mask, available_mask)[0]
    step = jaxprs.replace_fields(step, invars=[jaxprs.Var(counter_aval), jaxprs.Var(counter_aval), *step.invars])
    step_vjp = jaxprs.prune(step_vjp, keep_inputs=[True, True, *available_mask, *[True] * len(ct_avals)])[0]
    check_rematerializable(step, step_vjp)

    live_cts = zip(filter_list(cotangents, live_mask), ct_avals, strict=True)
    output_cts = [values.zeros(aval) if is_zero(ct) else cast(Array, ct) for ct, aval in live_cts]
    trip_count, *stack = residuals
    args = as_arrays([trip_count, trip_count, *loop.consts, *filter_list(loop.carry, saved_mask), *output_cts, *stack])
    axes = tuple(sorted(get_varying_axes(loop.cond.out_avals[0]) & get_used_axis_names(step_vjp), key=str))
    reverse_loop = functools.partial(reversal.reverse_across_devices, axes) if axes else reversal.reverse_loop.bind
    outputs = reverse_loop(*args, steps=reversal.StepJaxprs(step, step_vjp), options=options)
    carry_cts, const_cts = split_list(outputs, len(output_cts))
    return merge_lists(input_mask, [*const_cts, *carry_cts], [None] * len(input_mask))


def _find_checkpointed_carries(body: Jaxpr, forward_body: Jaxpr, active_mask: Mask) -> list[bool]:
    """Return the carries that a checkpoint must hold. A write-only buffer is not one of them."""
    carry_mask, run_body = active_mask[len(active_mask) - len(body.outvars) :], functools.partial(jaxprs.run, body)

    def compute_residuals(*args: Array) -> list[Array]:
        run_active = _restrict_function(run_body, args, active_mask, carry_mask)
        return jax.tree.leaves(_rematerialize_vjp(run_active, *filter_list(args, active_mask)))

    used_mask = _find_used_carries(jaxprs.trace_closed(compute_residuals, body.in_avals), len(carry_mask))
    return _add_carry_dependencies(strip_effects(forward_body), used_mask)


def _linearize_loop(perturbed: Mask, args: Sequence[Array], params: Params) -> Linearized:
    original, options = While.from_params(args, params), params["options"]
    loop, body_offset = original.with_shared_consts(), len(original.cond_consts)
    carry_mask = find_reached_carries(transforms.find_perturbed_outputs, original.body, perturbed[body_offset:])
    active_mask = [*[False] * body_offset, *perturbed[body_offset : len(loop.consts)], *carry_mask]
    forward_loop = original.replace(body=_apply_forward_rules(original.body, active_mask[body_offset:]))
    forward_body = forward_loop.with_shared_consts().body
    saved_mask = _find_checkpointed_carries(loop.body, forward_body, active_mask) if any(carry_mask) else carry_mask
    can_save = options.saves_forward and options.progress is None and not get_varying_axes(loop.cond.out_avals[0])
    initial_state = as_arrays(filter_list(loop.carry, saved_mask))
    if can_save and any(saved_mask) and checkpoints.select_slot_count(initial_state, options) > 1:
        outputs = reversal.save_checkpoints.bind(
            *args, cond=loop.cond, body=forward_body, saved_mask=saved_mask, options=options
        )
    else:
        outputs = reversal.run_with_counter(forward_loop)
    carry, saved = split_list(outputs, len(saved_mask))
    template = loop.replace(cond_consts=(), consts=(), carry=())  # the linear jaxpr must not hold tracers
    inputs, options = [*as_arrays(loop.consts), *initial_state], options._replace(progress=None)
    input_counts = len(loop.consts), sum(saved_mask)

    def pull_back(residuals: Sequence[Array], cotangents: Sequence[Cotangent]) -> list[Array | None]:
        consts, initial, saved = split_list(residuals, *input_counts)
        loop = template.replace(consts=consts, carry=merge_lists(saved_mask, initial, [None] * len(saved_mask)))
        zeros = list(map(proxies.Zero, filter_list(loop.body.out_avals, carry_mask, False)))
        cotangents = merge_lists(carry_mask, cotangents, zeros)
        input_cts = _run_backward_pass(loop, forward_body, active_mask, saved_mask, options, saved, cotangents)
        return filter_list(input_cts, perturbed)

    return carry, carry_mask, [*inputs, *saved], pull_back


def transpose_loop(cotangents: Sequence[Cotangent], args: Sequence[Array], params: Params) -> list[Array | None]:
    linear_mask = [type(x) is proxies.UndefinedPrimal for x in args]
    operands = [values.zeros(x.aval) if flag else x for x, flag in zip(args, linear_mask, strict=True)]
    original = While.from_params(operands, params)
    if any(jaxprs.is_ref(aval) for jaxpr in original.bodies for aval in jaxpr.in_avals):
        raise NotImplementedError(
            "A while loop that uses a Ref has a gradient, but no `linear_transpose`. Carry the Ref's value instead."
        )
    loop = original.with_shared_consts()
    carry_mask = find_reached_carries(transforms.find_unknown_outputs, loop.body, linear_mask)
    active_mask, options = [*linear_mask[: len(loop.consts)], *carry_mask], params["options"]._replace(progress=None)
    # Dead code elimination cannot decide this: before JAX 0.12, each result of an inner loop keeps all its operands.
    if any(transforms.find_unknown_outputs(strip_effects(loop.cond), active_mask)):
        raise ValueError(
            "A while loop whose condition depends on the linear inputs is not linear, and has no transpose."
        )
    control_loop, _ = _extract_pure_loop(loop, [False] * len(carry_mask))
    jaxpr = jaxprs.trace_primitive(While.primitive, list(map(typeof, original.operands)), **original.params)
    options = add_pair(options, jaxpr, linear_mask)
    residuals = run_in_region(lambda: reversal.run_with_counter(control_loop)[-1:], options=options)
    input_cts = call_in_region(
        lambda: _run_backward_pass(loop, loop.body, active_mask, None, options, residuals, cotangents), options
    )
    return [ct if flag else None for ct, flag in zip(input_cts, linear_mask, strict=True)]


vjp_proxy = proxies.create_vjp_proxy(While.primitive, _linearize_loop)
transpose_proxy = proxies.create_transpose_proxy(While.primitive, transpose_loop)


def _bind_with_separate_effects(unperturbed: Sequence[Array], loop: While) -> list[Array]:
    """The function that `jax.linearize` returns runs the loop again. So the effects get a loop with no derivative."""
    if not any(map(get_external_effects, loop.bodies)):
        return bind_forwarding(loop)
    is_perturbed = lambda x: values.is_inexact(typeof(x)) and not any(x is y for y in unperturbed)
    perturbed = list(map(is_perturbed, (*loop.consts, *loop.carry)))
    active_mask = find_reached_carries(transforms.find_perturbed_outputs, strip_effects(loop.body), perturbed)
    outputs = While.from_params(list(map(values.stop_gradient_linear, as_arrays(loop.operands))), loop.params).bind()
    if not any(active_mask):
        return outputs
    pure_loop, live_mask = _extract_pure_loop(loop, active_mask)
    return merge_lists(live_mask, bind_forwarding(pure_loop), filter_list(outputs, live_mask, False))


def bind_reversible(loop: While, unperturbed: Sequence[Array] | None = None) -> list[Array]:
    """Bind `loop` in the form that the rules require: with a scalar predicate, and with its Refs discharged.

    `unperturbed` is given for `jax.linearize`, and has the operands that have no derivative.
    """
    bind = bind_forwarding if unperturbed is None else functools.partial(_bind_with_separate_effects, unperturbed)
    return bind_discharged(loop.with_scalar_predicate(), bind)
