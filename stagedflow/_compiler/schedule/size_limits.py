"""A cheap filter on jaxprs, which spares generating code for loops whose operations are too large to gain."""

from collections.abc import Iterable

from stagedflow._compat.jaxprs import Eqn, Jaxpr
from stagedflow._compiler.errors import UnprofitableError
from stagedflow._compiler.frontend.supported_primitives import describe_operation, is_supported
from stagedflow._compiler.tensor.storage import MAX_REGISTER_ELEMENTS
from stagedflow._ir import array_sizes, traits, walk
from stagedflow._ir.trait_table import Kind

MAX_ELEMENTS, MAX_MULTIPLICATIONS = 1 << 16, 1 << 18
# The limits are those of one CPU thread. For a kernel with all cores, the cost model decides up to this many times as
# much.
_ALL_CORES_FACTOR = 64


def _find_excess(eqn: Eqn, factor: int) -> str | None:
    kind, sizes = traits.get_kind(eqn), [array_sizes.count_elements(atom.aval) for atom in (*eqn.invars, *eqn.outvars)]
    if kind in (Kind.FREE, Kind.CONTROL, Kind.CALL):
        return None
    accessed = sizes[-1:] if kind is Kind.READ else sizes[1:-1] if kind is Kind.WRITE else sizes
    count, unit, limit = max(accessed, default=0), "elements", factor * MAX_ELEMENTS
    if kind is Kind.DOT:
        count, unit, limit = array_sizes.count_multiplies(eqn), "multiplications", factor * MAX_MULTIPLICATIONS
    return f"its {describe_operation(eqn)} has {count:,} {unit}; the limit is {limit:,}" if count > limit else None


def check_size_limits(jaxpr: Jaxpr, has_all_cores: bool = False) -> None:
    for eqn in walk.walk(jaxpr):
        if (reason := _find_excess(eqn, _ALL_CORES_FACTOR if has_all_cores else 1)) is not None:
            raise UnprofitableError(reason)


def suits_a_kernel(eqn: Eqn, factor: int = 1) -> bool:
    """Whether `eqn` would let an unbatched loop be a kernel, as far as can be told without generating code."""
    return all(
        is_supported(nested) and _find_excess(nested, factor) is None for nested in walk.collect_nested_eqns(eqn)
    )


def suits_a_cpu_kernel(eqn: Eqn) -> bool:
    """Like `suits_a_kernel`, within the limits of all cores."""
    return suits_a_kernel(eqn, _ALL_CORES_FACTOR)


def estimate_code_size(eqns: Iterable[Eqn]) -> int:
    """In instructions. An operation on an array in registers is unrolled, and any other is a loop."""
    sizes = (
        array_sizes.count_total_elements(eqn.outvars)
        for eqn in eqns
        if traits.get_kind(eqn) not in (Kind.FREE, Kind.MOVE)
    )
    return sum(min(size, MAX_REGISTER_ELEMENTS) for size in sizes)
