"""Guard a while loop with a cond, if XLA could otherwise run one of its callbacks although the trip count is zero.

XLA hoists a `pure_callback` whose arguments are loop-invariant.
"""

from collections.abc import Callable, Sequence

from jax import Array

from stagedflow._compat.jaxprs import Eqn, Jaxpr, Var
from stagedflow._ir import dataflow, traits, walk
from stagedflow._ir.lists import filter_list
from stagedflow._ir.views import Cond, While, as_arrays, view
from stagedflow._passes.context import Loop


def _is_pure_callback(eqn: Eqn) -> bool:
    return traits.get_name(eqn) in ("pure_callback", "ffi_call") and not eqn.effects


def _has_invariant_callback(body: Jaxpr, is_invariant: Sequence[bool]) -> bool:
    """`is_invariant` has a flag for each leading input of `body`. The other inputs are loop-variant."""
    sources: list[Var] = filter_list(body.invars[: len(is_invariant)], is_invariant)
    invariant_eqns = dataflow.find_computable_eqns(body, sources, lambda _: True)
    if any(_is_pure_callback(inner) for eqn in invariant_eqns for inner in walk.collect_nested_eqns(eqn)):
        return True
    invariants = {*sources, *dataflow.collect_results(invariant_eqns)}
    inner_loops = [loop for loop in map(view, body.eqns) if isinstance(loop, Loop)]
    get_flags = lambda loop: [type(atom) is not Var or atom in invariants for atom in loop.consts]
    return any(_has_invariant_callback(loop.body, get_flags(loop)) for loop in inner_loops)


def run_guarded(loop: Loop, run_loop: Callable[[While], list[Array]]) -> list[Array] | None:
    """Return None if `loop` needs no guard. The guard is needed for correctness, so it cannot be disabled."""
    if not isinstance(loop, While) or not _has_invariant_callback(loop.body, [True] * len(loop.consts)):
        return None
    scalar_loop = loop.with_scalar_predicate()

    def run_step(_: Array, *carry: Array) -> list[Array]:
        next_carry = scalar_loop.step(*carry)
        return [scalar_loop.proceed(*next_carry), *next_carry]

    def run_steps() -> list[Array]:
        carry = [initial_predicate, *initial_carry]
        return run_loop(While.trace(lambda predicate, *_: predicate, run_step, carry, like=loop.body))[1:]

    initial_carry = as_arrays(scalar_loop.carry)
    initial_predicate = scalar_loop.proceed(*initial_carry)
    return Cond.trace(initial_predicate, [lambda: initial_carry, run_steps]).bind()
