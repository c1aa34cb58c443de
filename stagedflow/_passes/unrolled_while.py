"""`while_loop(unroll=n)`. It is applied when the loop is lowered, so that every rule sees the original loop."""

from collections.abc import Sequence

from jax import Array

from stagedflow._compat.jaxprs import Eqn, Jaxpr
from stagedflow._ir import array_sizes, traits, values, walk
from stagedflow._ir.views import Cond, While, view

# For a carry of up to this many elements, a speculative step and a select are faster than a conditional.
MAX_SELECTED_ELEMENTS = 1 << 12


def _run_unrolled(loop: While, unroll_factor: int) -> list[Array]:
    carry_types = loop.body.out_avals
    is_small = sum(map(array_sizes.count_elements, carry_types)) <= MAX_SELECTED_ELEMENTS
    is_speculative = is_small and traits.is_hoistable(loop.body) and all(map(traits.is_plain_type, carry_types))

    def run_predicated_step(predicate: Array, carry: list[Array]) -> list[Array]:
        if is_speculative:
            return [values.select(predicate, new, old) for new, old in zip(loop.step(*carry), carry, strict=True)]
        return Cond.trace(predicate, [lambda: carry, lambda: loop.step(*carry)]).bind()

    def run_steps(*initial_carry: Array) -> list[Array]:
        carry = loop.step(*initial_carry)
        for _ in range(unroll_factor - 1):
            carry = run_predicated_step(loop.proceed(*carry), carry)
        return carry

    return While.trace(loop.proceed, run_steps, loop.carry).bind()


def unroll_whiles(jaxpr: Jaxpr, unroll_factor: int) -> Jaxpr:
    def run_equation(eqn: Eqn, inputs: list[Array]) -> Sequence[Array] | None:
        loop = view(eqn, inputs)
        # The condition is evaluated again after it has returned false, so it must be speculatable.
        if isinstance(loop, While) and traits.is_speculatable(loop.cond):
            return _run_unrolled(loop.with_scalar_predicate(), unroll_factor)
        return None

    return jaxpr if unroll_factor == 1 else walk.rewrite_jaxpr(jaxpr, run_equation)
