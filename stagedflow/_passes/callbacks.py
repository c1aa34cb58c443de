"""Moves the callbacks of a loop to an outer loop, so that the steps between them can be a kernel.

The tail of a step is its callbacks and all that depends on them. The inner loop runs whole steps, with zeros for the
results of callbacks, until one would have called back. It saves the operands of that step's tail, and the outer loop
runs the tail again with its callbacks. So each fires as often and in the order that it does in lax.
"""

from collections.abc import Callable, Sequence
from functools import partial

from jax import Array, lax

from stagedflow._compat import jaxprs
from stagedflow._compat.avals import typeof
from stagedflow._compat.jaxprs import Eqn, Jaxpr, Var
from stagedflow._compiler.frontend.supported_primitives import find_unsupported_reason
from stagedflow._ir import array_sizes, dataflow, equinox, traits, values, walk
from stagedflow._ir.lists import filter_list, merge_lists, split_list
from stagedflow._ir.scan_as_while import scan_as_while
from stagedflow._ir.trait_table import CALLBACKS
from stagedflow._ir.views import Cond, Scan, While, as_arrays, view
from stagedflow._passes.context import Loop, PassContext

NAME = "defer_callbacks"
# Each step saves the operands of its tail, which must be few: in bytes, or as a fraction of the step's time.
_MAX_SAVED_BYTES, _MAX_SAVING_FRACTION = 256, 0.1
# If every step calls back, a shorter step than this gains nothing from a kernel.
_MIN_UNCONDITIONAL_SECONDS = 2e-5


def _is_callback(eqn: Eqn) -> bool:
    return traits.get_name(eqn) in CALLBACKS and not equinox.get_error_callback_name(eqn)


def _has_callback(eqn: Eqn) -> bool:
    return any(map(_is_callback, walk.collect_nested_eqns(eqn)))


def _run_without_callbacks(jaxpr: Jaxpr, *args: Array) -> list[Array]:
    """Return whether `jaxpr` would reach a callback, and then its results, which hold only if it would not."""
    flags = [lax.full((), False)]

    def skip_callback(eqn: Eqn, inputs: list[Array]) -> Sequence[Array] | None:
        if not _has_callback(eqn):
            return None
        if isinstance(cond := view(eqn, inputs), Cond):
            flag, *results = cond.map_bodies(_run_without_callbacks).bind()
        else:
            flag, results = lax.full((), True), [values.zeros(y.aval) for y in eqn.outvars]
        flags.append(flags[-1] | flag)
        return results

    results = walk.evaluate(jaxpr, args, skip_callback)
    return [flags[-1], *results]


def _is_harmless_after_callback(eqn: Eqn) -> bool:
    """Whether `eqn` may run on the zeros that stand for the results of callbacks."""
    if isinstance(cond := view(eqn), Cond):
        return all(_is_harmless_after_callback(inner) for branch in cond.branches for inner in branch.eqns)
    return _is_callback(eqn) or traits.is_speculatable(eqn)


class _SplitStep:
    """The body of a while loop as a head, which has no callback, and a tail."""

    def __init__(self, loop: While) -> None:
        self.loop, body = loop, loop.body
        tail_vars, tail_eqns = set[Var](), list[Eqn]()
        for eqn in body.eqns:
            if _has_callback(eqn) or not tail_vars.isdisjoint(dataflow.filter_variables(eqn.invars)):
                tail_eqns.append(eqn)
                tail_vars.update(eqn.outvars)
        self.is_from_tail = [dataflow.contains_atom(y, tail_vars) for y in body.outvars]
        self.head_outputs = filter_list(body.outvars, self.is_from_tail, False)
        # The constants and the next carry are available after the inner loop anyway.
        available = {*loop.inputs[0], *body.constvars, *dataflow.filter_variables(self.head_outputs)}
        operands = dataflow.find_free_variables(tail_eqns)
        self.saved_vars = [var for var in operands if var not in available]
        self.tail = jaxprs.make_jaxpr(operands, filter_list(body.outvars, self.is_from_tail), tail_eqns)

    def run_tail(
        self, run: Callable[..., list[Array]], head_carry: Sequence[Array], saved: Sequence[Array]
    ) -> list[Array]:
        body = self.loop.body
        variables = *body.constvars, *self.loop.inputs[0], *self.head_outputs, *self.saved_vars
        pairs = zip(variables, (*body.consts, *self.loop.consts, *head_carry, *saved), strict=True)
        environment = {var: x for var, x in pairs if isinstance(var, Var)}
        return run(self.tail, *(environment[var] for var in self.tail.invars))

    def run_quiet_step(self, _: Array, *state: Array) -> list[Array]:
        """The state is the carry and the saved operands. The result has a flag for a skipped callback before them."""
        carry = state[: len(self.loop.carry)]
        known = dict(zip(self.loop.body.invars, (*as_arrays(self.loop.consts), *carry), strict=True))
        results = dataflow.evaluate_slice(self.loop.body, known, [*self.head_outputs, *self.saved_vars])
        head_carry, saved = split_list(results, len(self.head_outputs))
        flag, *tail_carry = self.run_tail(_run_without_callbacks, head_carry, saved)
        return [flag, *merge_lists(self.is_from_tail, tail_carry, head_carry), *saved]


def _find_refusal(step: _SplitStep, context: PassContext) -> str | None:
    body, model = step.loop.body, context.cost_model
    if not all(map(_is_harmless_after_callback, step.tail.eqns)):
        return "a callback is in an inner loop, or an inner loop depends on its result"
    head_eqns = dataflow.slice_backward(body, [*step.head_outputs, *step.saved_vars])
    if any(eqn.effects for eqn in body.eqns if not _has_callback(eqn)):
        return "the body has other effects"
    head_seconds = model.estimate_equations_seconds(head_eqns, with_overhead=True)
    saved_bytes = array_sizes.count_total_bytes([*step.saved_vars, *step.tail.outvars])
    if (
        saved_bytes > _MAX_SAVED_BYTES
        and model.estimate_load_seconds(2 * saved_bytes) > _MAX_SAVING_FRACTION * head_seconds
    ):
        return f"each step would copy {saved_bytes:,} bytes for its callbacks"
    if any(map(_is_callback, step.tail.eqns)) and head_seconds < _MIN_UNCONDITIONAL_SECONDS:
        return "every step calls back, which takes longer than the rest of it"
    return None


def run_between_callbacks(
    loop: Loop, context: PassContext, run_inner: Callable[[Loop, PassContext], list[Array]]
) -> list[Array] | None:
    """Return the results of `loop`, or None if it has no callback or its steps between callbacks cannot be a kernel."""
    if not any(map(_has_callback, loop.body.eqns)) or not context.is_pass_enabled(NAME):
        return None
    if isinstance(loop, Scan) and not (isinstance(loop.length, int) and loop.length):
        return context.report_missed(NAME, "the trip count is zero or symbolic")
    original = scan_as_while(loop) if isinstance(loop, Scan) else loop
    if original.has_array_predicate or not traits.is_speculatable(original.cond):
        return context.report_missed(NAME, "its predicate is an array, or has a loop or an effect")
    if not all(traits.is_plain_type(typeof(x)) for x in original.operands):
        return context.report_missed(NAME, "an operand has a type that a kernel cannot take")
    step = _SplitStep(original)
    if (reason := _find_refusal(step, context)) is not None:
        return context.report_missed(NAME, reason)
    carry_count, quiet_avals = len(original.carry), [typeof(False), *original.body.out_avals]
    quiet_body = jaxprs.trace_closed(step.run_quiet_step, [*quiet_avals, *(var.aval for var in step.saved_vars)])
    if (reason := find_unsupported_reason(quiet_body)) is not None:
        return context.report_missed(NAME, reason)

    def run_until_callback(*carry: Array) -> list[Array]:
        initial = [lax.full((), False), *carry, *(values.zeros(var.aval) for var in step.saved_vars)]
        proceed = lambda flag, *state: ~flag & original.proceed(*state[:carry_count])
        _, *state = run_inner(While.trace(proceed, partial(jaxprs.run, quiet_body), initial, like=loop.body), context)
        head_carry = filter_list(state[:carry_count], step.is_from_tail, False)
        # If the inner loop has ended without a callback, its last tail has none to repeat.
        return merge_lists(step.is_from_tail, step.run_tail(jaxprs.run, head_carry, state[carry_count:]), head_carry)

    context.report_applied(NAME)
    return While.trace(original.proceed, run_until_callback, original.carry, like=loop.body).bind()[
        isinstance(loop, Scan) :
    ]
