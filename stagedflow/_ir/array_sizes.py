"""The element, byte and multiplication counts of arrays and equations."""

import math
from collections.abc import Iterable

from stagedflow._compat.avals import get_array_type
from stagedflow._compat.jaxprs import Atom, Aval, Eqn
from stagedflow._ir.trait_table import Kind

# The size that a symbolic dimension counts as.
SYMBOLIC_DIMENSION_SIZE = 1 << 30
ELEMENTWISE_KINDS = frozenset({Kind.CHEAP, Kind.MODERATE, Kind.EXPENSIVE})


def count_elements(aval: Aval) -> int:
    """Return the number of elements."""
    return _multiply_sizes(getattr(aval, "shape", ()))


def count_total_elements(atoms: Iterable[Atom]) -> int:
    return sum(count_elements(atom.aval) for atom in atoms)


def _multiply_sizes(sizes: Iterable[object]) -> int:
    return math.prod(n if isinstance(n, int) else SYMBOLIC_DIMENSION_SIZE for n in sizes)


def count_bytes(aval: Aval) -> int:
    return count_elements(aval) * getattr(getattr(aval, "dtype", None), "itemsize", 0)


def count_total_bytes(atoms: Iterable[Atom]) -> int:
    return sum(count_bytes(atom.aval) for atom in atoms)


def count_multiplies(dot: Eqn) -> int:
    (contracting, _), _ = dot.params["dimension_numbers"]
    lhs = get_array_type(dot.invars[0])
    return count_elements(dot.outvars[0].aval) * _multiply_sizes(lhs.shape[i] for i in contracting)
