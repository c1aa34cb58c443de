"""Selecting kernels or XLA for both passes of a gradient at once.

The backward pass may not be traced until the forward pass has run. So the verdict is based on the loop and the VJP of
one step with a cotangent for every result, which has every operation that any backward pass can have.
"""

from collections.abc import Hashable, Iterator, Sequence
from functools import partial

import jax
from jax import Array

from stagedflow._cache.bounded_cache import BoundedCache
from stagedflow._cache.parameters import KeyBuilder
from stagedflow._cache.signature import get_signature
from stagedflow._compat import jaxprs, transforms
from stagedflow._compat.jaxprs import Eqn, Jaxpr
from stagedflow._compat.lowering import Target
from stagedflow._compat.runtime import get_trace_context, weak_cache
from stagedflow._compiler.cuda.backend import MINIMAL_TARGET
from stagedflow._compiler.errors import NoKernelError, UnsupportedError
from stagedflow._compiler.frontend.supported_primitives import describe_unsupported, is_supported
from stagedflow._compiler.schedule import gradients, legality, size_limits
from stagedflow._compiler.tensor.ir import Block
from stagedflow._ir import dataflow, equinox, inlining, traits, values
from stagedflow._ir.gradient_pair import GradientPair, Verdict
from stagedflow._ir.lists import filter_list, merge_lists, split_list
from stagedflow._ir.options import Options
from stagedflow._ir.views import Scan, While, view
from stagedflow._passes import gradient_pairs, log
from stagedflow._passes.context import HAS_PROGRESS_BAR, KERNELS
from stagedflow._passes.flatten import flatten_jaxpr

_KERNEL_PLATFORMS = Target(("cpu", "cuda"), partitioned=False, exported=False)
# Outside `jit`, a loop is differentiated again whenever a number in its closure changes.
_verdicts = BoundedCache[Verdict]("stagedflow gradient verdicts", 512)


def _trace_step_vjp(loop: Scan | While, perturbed: Sequence[bool]) -> Jaxpr:
    """Trace the results of one step and its input cotangents. `perturbed` has a flag for each of `loop.args`."""
    body, (consts, carry, xs) = loop.body, split_list(perturbed, len(loop.consts), len(loop.carry))
    find_perturbed = lambda flags: transforms.find_perturbed_outputs(body, [*consts, *flags, *xs])
    carry = dataflow.solve_fixed_point(lambda flags: find_perturbed(flags)[: len(flags)], carry)
    inputs, outputs = [*consts, *carry, *xs], find_perturbed(carry)

    def compute_vjp(*args: Array) -> list[Array]:
        primals, cotangents = split_list(args, len(inputs))

        def run_step(*active: Array) -> tuple[list[Array], list[Array]]:
            results = jaxprs.run(body, *merge_lists(inputs, active, filter_list(primals, inputs, False)))
            return filter_list(results, outputs), filter_list(results, outputs, False)

        results, pullback, unperturbed_results = jax.vjp(run_step, *filter_list(primals, inputs), has_aux=True)
        return [*results, *unperturbed_results, *pullback(cotangents)]

    cotangent_avals = [aval.to_ct_aval() for aval in filter_list(body.out_avals, outputs)]
    return jaxprs.prune(jaxprs.trace_closed(compute_vjp, [*body.in_avals, *cotangent_avals]))[0]


def _trace_step_vjps(jaxpr: Jaxpr, perturbed: Sequence[bool]) -> list[Jaxpr]:
    active = dataflow.find_dependents(jaxpr, filter_list(jaxpr.invars, perturbed))
    is_perturbed = lambda atom: dataflow.contains_atom(atom, active) and values.is_inexact(atom.aval)
    loops = [loop for eqn in jaxpr.eqns if isinstance(loop := view(eqn), Scan | While)]
    try:
        return [_trace_step_vjp(loop, list(map(is_perturbed, loop.args))) for loop in loops]
    except Exception as error:  # a custom rule may raise anything, to forbid a cotangent that the user never passes
        raise UnsupportedError(f"the VJP of its step raises {type(error).__name__}") from None


def _iterate_operations(jaxpr: Jaxpr) -> Iterator[Eqn]:
    """Yield each equation but calls and control flow, at any depth. Raises if no kernel can hold one."""
    for eqn in jaxpr.eqns:
        if equinox.is_batch_reduction(eqn) and equinox.get_expansion(eqn, jaxpr, is_batch_element=True) is not None:
            continue
        bodies = (
            traits.get_subjaxprs(eqn)
            if view(eqn) or gradient_pairs.get_pair(eqn)
            else [inlining.get_inlinable_body(eqn)]
        )
        if None in bodies and not equinox.get_error_callback_name(eqn):
            yield eqn
            continue
        for body in filter(None, bodies):
            yield from _iterate_operations(body)
        if not is_supported(eqn):
            raise UnsupportedError(describe_unsupported(eqn))


def _collect_distinct(operations: Sequence[Eqn]) -> Jaxpr:
    """Return a jaxpr with each distinct operation once, on fresh inputs. It compiles far faster than the loop."""
    keys, distinct = KeyBuilder(), dict[Hashable, Eqn]()
    for eqn in operations:
        avals = tuple(atom.aval for atom in eqn.invars)
        distinct.setdefault((eqn.primitive, eqn.ctx, avals, keys.get_key(tuple(eqn.params.items()))), eqn)
    create_fresh_vars = lambda atoms: [jaxprs.Var(atom.aval) for atom in atoms]
    eqns = [
        jaxprs.rebuild_eqn(e, e.primitive, create_fresh_vars(e.invars), create_fresh_vars(e.outvars), e.params)
        for e in distinct.values()
    ]
    return jaxprs.make_jaxpr([x for eqn in eqns for x in eqn.invars], [y for eqn in eqns for y in eqn.outvars], eqns)


def _check_operations(operations: Sequence[Eqn]) -> Block:
    legality.check_code_size(size_limits.estimate_code_size(operations))
    return gradients.check_compilable(
        flatten_jaxpr(_KERNEL_PLATFORMS, _collect_distinct(operations), is_kernel_body=True)
    )


def _check_programs(jaxpr: Jaxpr, perturbed: Sequence[bool]) -> Verdict:
    try:
        if gradient_pairs.has_unpaired_loop(jaxpr):
            raise UnsupportedError(gradient_pairs.UNPAIRED_LOOP)
        # A loop that is rejected for its own operations is not differentiated a second time.
        programs = [_check_operations(list(_iterate_operations(jaxpr)))]
        for step in _trace_step_vjps(jaxpr, perturbed):
            programs.append(_check_operations(list(_iterate_operations(step))))
    except NoKernelError as reason:
        return Verdict(str(reason), str(reason))
    try:
        gradients.check_gpu_limits(programs, len(jaxpr.invars) + len(jaxpr.outvars), MINIMAL_TARGET)
    except NoKernelError as reason:
        return Verdict(None, str(reason))
    return Verdict(None, None)


def _select_verdict(jaxpr: Jaxpr, perturbed: tuple[bool, ...]) -> Verdict:
    signature = get_signature(jaxpr)
    is_cacheable = not (signature.references_user_objects or signature.references_rules)
    key = signature.key, perturbed, get_trace_context()
    if (verdict := _verdicts.get(key) if is_cacheable else None) is None:
        with log.use_defaults():
            verdict = _check_programs(jaxpr, perturbed)
        if is_cacheable:
            _verdicts.put(key, verdict)
    return verdict


def _create_xla_pair(reason: str) -> GradientPair:
    return GradientPair(partial(Verdict, reason, reason))


@weak_cache
def _create_pair(jaxpr: Jaxpr, perturbed: tuple[bool, ...]) -> GradientPair:
    # `disable_passes` applies where the loop is differentiated, since its passes may be compiled in different scopes.
    if log.is_disabled(KERNELS):
        return _create_xla_pair(log.DISABLED_REASON)
    # A copy, so that the cached pair does not keep its own key alive.
    return GradientPair(partial(_select_verdict, jaxprs.replace_fields(jaxpr), perturbed))


def add_pair(options: Options, jaxpr: Jaxpr, perturbed: Sequence[bool]) -> Options:
    """Return `options` for the gradient of the top-level loops of `jaxpr` with respect to the `perturbed` inputs.

    A pass that is differentiated again keeps its pair, so that it still rounds as the other pass does.
    """
    if options.pair is not None:
        return options
    if options.progress is not None:
        return options._replace(pair=_create_xla_pair(HAS_PROGRESS_BAR))
    return options._replace(pair=_create_pair(jaxpr, tuple(perturbed)))
