"""The differentiation rules of a region, which rewrite its loops before JAX differentiates or transposes them."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

import jax
from jax import Array

from stagedflow._compat import jaxprs, proxies, transforms
from stagedflow._compat.avals import typeof
from stagedflow._compat.jaxprs import Eqn, Jaxpr
from stagedflow._compat.residual_layouts import track_residual_layouts
from stagedflow._compat.runtime import weak_cache
from stagedflow._compat.tables import Rule
from stagedflow._ir import array_sizes, dataflow, equinox, inlining, sites, traits, walk
from stagedflow._ir.lists import filter_list
from stagedflow._ir.options import DEFAULTS, Options
from stagedflow._ir.region import region_p
from stagedflow._ir.scan_as_while import scan_as_while
from stagedflow._ir.views import Scan, While, view
from stagedflow._passes.pipeline import optimize_before_autodiff
from stagedflow._rules.grad import atomic_steps, branch_invariants, fused_passes, last_step, while_gradients
from stagedflow._rules.grad.pair_selection import add_pair

Arrays = Sequence[Array]
Mode = Literal["jvp", "linearize", "vjp"]


def _has_primitive(jaxpr: Jaxpr, *names: str) -> bool:
    return any(traits.get_name(eqn) in names for eqn in jaxpr.eqns)


def _uses_refs(eqn: Eqn) -> bool:
    return any(jaxprs.is_ref(atom.aval) for atom in eqn.invars)


def _defer_checkpoints(jaxpr: Jaxpr) -> Jaxpr:
    """Make the while loops of `jaxpr` save their checkpoints in the backward pass instead of the forward pass."""

    def update_options(eqn: Eqn) -> Eqn:
        options = eqn.params.get("options", DEFAULTS) if eqn.primitive is region_p else None
        if options is not None and (options.checkpoints or _has_primitive(eqn.params["call_jaxpr"], "while")):
            return eqn.replace(params={**eqn.params, "options": options._replace(saves_forward=False)})
        is_call = traits.get_name(eqn) in ("region", "cond", "jit")
        return walk.map_subjaxprs(eqn, _defer_checkpoints) if is_call else eqn

    return walk.map_equations(jaxpr, update_options)


@weak_cache
def _prepare_loops(jaxpr: Jaxpr, options: Options, mode: Mode, perturbed: tuple[bool, ...] = ()) -> Jaxpr:
    """The mode "jvp" does not need to know which inputs are `perturbed`."""
    active = dataflow.find_dependents(jaxpr, filter_list(jaxpr.invars, perturbed) if perturbed else [])

    def rewrite_eqn(eqn: Eqn, inputs: list[Array]) -> list[Array] | None:
        unperturbed = [
            x for x, atom in zip(inputs, eqn.invars, strict=True) if not dataflow.contains_atom(atom, active)
        ]
        bind_while = partial(while_gradients.bind_reversible, unperturbed=unperturbed if mode == "linearize" else None)
        loop = view(eqn, inputs)
        if isinstance(loop, While) and (mode != "jvp" or _uses_refs(eqn)):
            return bind_while(loop)
        if not isinstance(loop, Scan):
            return None
        saves_residuals = mode != "jvp" and not options.checkpoints
        with sites.annotate_staged_equations():
            loop = optimize_before_autodiff(
                loop.replace(body=inlining.inline_jits(loop.body)), saves_residuals, unperturbed
            )
            if options.checkpoints and loop.length:
                return bind_while(scan_as_while(loop))[1:]
            loop = loop if mode == "jvp" else branch_invariants.rematerialize_branches(loop)
            return atomic_steps.bind_scan(loop.replace(body=_defer_checkpoints(loop.body)))

    prepared = walk.rewrite_jaxpr(jaxpr, rewrite_eqn)
    return walk.insert_proxies(prepared, options, while_gradients.vjp_proxy) if mode == "vjp" else prepared


def jvp_region(default: Rule, primals: Arrays, tangents: Arrays, *, call_jaxpr: Jaxpr, **params: Options) -> object:
    track_residual_layouts()
    has_stateful_while = _has_primitive(call_jaxpr, "while") and any(map(_uses_refs, call_jaxpr.eqns))
    if has_stateful_while or _has_primitive(call_jaxpr, "scan"):
        call_jaxpr = _prepare_loops(call_jaxpr, params.get("options", DEFAULTS), "jvp")
    return default(primals, tangents, call_jaxpr=call_jaxpr, **params)


def _rematerializes_steps(loop: Scan | While, options: Options) -> bool:
    """Whether the backward pass of `loop` recomputes several consecutive steps."""
    if isinstance(loop, While) or options.checkpoints:
        return True
    # Equinox's loops get their own pairs. Under `vmap` they give a scan residuals that depend on the whole batch.
    if any(map(equinox.is_batch_reduction, walk.walk(loop.body))):
        return False
    checkpointed = (traits.get_callee(eqn) for eqn in walk.walk(loop.body) if traits.get_name(eqn) == "remat2")
    return any(map(walk.has_loop, filter(None, checkpointed)))


def linearize_region(
    default: Rule, is_vjp: bool, perturbed: Sequence[bool], *args: Array, call_jaxpr: Jaxpr, **params: Options
) -> object:
    track_residual_layouts()
    loops = [loop for eqn in call_jaxpr.eqns if isinstance(loop := view(eqn), Scan | While)]
    batch_size = max(map(transforms.get_batch_size, args), default=1) if is_vjp else 1
    if vjp_rule := fused_passes.create_vjp_rule(call_jaxpr, params.get("options", DEFAULTS), perturbed, batch_size):
        return proxies.create_linearize_rule(vjp_rule)(is_vjp, perturbed, *args)
    if any(_rematerializes_steps(loop, params.get("options", DEFAULTS)) for loop in loops):
        params["options"] = add_pair(params.get("options", DEFAULTS), call_jaxpr, perturbed)
    if loops:
        mode: Mode = "vjp" if is_vjp else "linearize"
        call_jaxpr = _prepare_loops(call_jaxpr, params.get("options", DEFAULTS), mode, tuple(perturbed))
    with sites.annotate_staged_equations() as notes:
        linearized = default(is_vjp, perturbed, *args, call_jaxpr=call_jaxpr, **params)
    if loops and sites.is_tracking():
        residuals = {id(x): x for x in jax.tree.leaves(linearized[2:-1]) if not any(x is arg for arg in args)}
        notes.saved_bytes = sum(array_sizes.count_bytes(typeof(x)) for x in residuals.values())
    return linearized


@weak_cache
def _prepare_transpose(
    jaxpr: Jaxpr, options: Options, linear_mask: tuple[bool, ...], used_outputs: tuple[bool, ...]
) -> Jaxpr:
    tangents = dataflow.find_dependents(jaxpr, filter_list(jaxpr.invars, linear_mask))
    outputs = filter_list(jaxpr.outvars, used_outputs)
    live = {
        *dataflow.filter_variables(
            [*outputs, *(v for eqn in dataflow.slice_backward(jaxpr, outputs) for v in eqn.invars)]
        )
    }

    def rewrite_eqn(eqn: Eqn, inputs: list[Array]) -> Sequence[Array] | None:
        loop = view(eqn.replace(primitive=proxies.unwrap_primitive(eqn.primitive)), inputs)
        if isinstance(loop, While):
            return loop.with_scalar_predicate().bind()
        if not isinstance(loop, Scan) or tangents.isdisjoint(eqn.outvars):
            return None
        carry_indices = range(len(loop.consts), len(loop.consts) + len(loop.carry))
        is_linear = [i in carry_indices or dataflow.contains_atom(v, tangents) for i, v in enumerate(eqn.invars)]
        guarded = last_step.guard_linear_scan(loop, is_linear, [v in live for v in eqn.outvars])
        return None if guarded is None else eqn.primitive.bind(*guarded.operands, **guarded.params)

    return walk.insert_proxies(walk.rewrite_jaxpr(jaxpr, rewrite_eqn), options, while_gradients.transpose_proxy)


def transpose_region(default: Rule, cotangents: Arrays, *args: object, call_jaxpr: Jaxpr, **params: Options) -> object:
    if _has_primitive(call_jaxpr, "scan", "while"):
        linear_mask = tuple(isinstance(arg, proxies.GradAccum) for arg in args)
        used_outputs = tuple(type(cotangent) is not proxies.Zero for cotangent in cotangents)
        call_jaxpr = _prepare_transpose(call_jaxpr, params.get("options", DEFAULTS), linear_mask, used_outputs)
    if "options" in params:  # the backward pass has no progress bar
        params["options"] = params["options"]._replace(progress=None, unroll=1)
    return default(cotangents, *args, call_jaxpr=call_jaxpr, **params)
