"""The flop count of XLA's own cost analysis, from which JAX decides whether to dispatch a program asynchronously."""

from stagedflow._compat.jaxprs import Eqn, Jaxpr
from stagedflow._ir import array_sizes, traits
from stagedflow._ir.trait_table import Kind

# The flops assumed for each element that a hash writes, and that a library routine reads or writes.
_RANDOM_FLOPS, _LIBRARY_FLOPS = 30, 20


def count_xla_flops(jaxpr: Jaxpr, is_batched: bool) -> int:
    """Estimate the flops that XLA's cost analysis reports for one batch element. It counts a loop body once."""
    return sum(_count_equation_flops(eqn, is_batched) for eqn in jaxpr.eqns)


def _count_equation_flops(eqn: Eqn, is_batched: bool) -> int:
    name, kind = traits.get_name(eqn), traits.get_kind(eqn)
    operand_size, result_size = (
        array_sizes.count_total_elements(eqn.invars),
        array_sizes.count_total_elements(eqn.outvars),
    )
    if kind in (Kind.CONTROL, Kind.CALL, Kind.OTHER) and (bodies := traits.get_subjaxprs(eqn)):
        counts = [count_xla_flops(body, is_batched) for body in bodies]
        if is_batched and name in ("cond", "while"):  # a batched predicate selects each result
            return sum(counts) + result_size
        return max(counts) if name == "cond" else sum(counts)
    if kind in (Kind.FREE, Kind.MOVE, Kind.READ, Kind.WRITE):
        return 0
    if kind is Kind.DOT:
        return 2 * array_sizes.count_multiplies(eqn)
    if kind is Kind.RANDOM:
        return _RANDOM_FLOPS * result_size
    if kind is Kind.REDUCTION:
        return operand_size
    return result_size if kind in array_sizes.ELEMENTWISE_KINDS else _LIBRARY_FLOPS * (operand_size + result_size)
