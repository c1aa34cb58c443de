"""Tracing of Python float arguments that change between calls of an optimized function.

A function may branch on such a float or compute with it in double precision, so each new value needs a new trace.
If the float is only combined with arrays, it can be traced instead, and a new value needs no retracing.
"""

import collections
from collections.abc import Callable, Sequence

import jax
import numpy as np

from stagedflow._cache.fingerprint import ClosureFingerprint, FingerprintProvider
from stagedflow._cache.signature import get_signature
from stagedflow._compat import jaxprs
from stagedflow._compat.jaxprs import Jaxpr
from stagedflow._ir import traits, walk
from stagedflow._staging.trace import Staged

# Python evaluates these in double precision and JAX in single. Unlike addition, they cannot amplify the error.
_STABLE_PRIMITIVES = frozenset({"mul", "div", "neg"})
_CONVERSION_PRIMITIVES = frozenset({"convert_element_type", "stage"})
# The product of a few floats in this range neither overflows nor underflows in single precision.
MIN_MAGNITUDE, MAX_MAGNITUDE = 1e-10, 1e10


class ConcreteFloatsError(Exception):
    """Tracing the floats could change the function's behavior."""


class FloatHistory(FingerprintProvider):
    """Records which float arguments of a function, by index, have changed between calls."""

    def __init__(self) -> None:
        self._first_values: dict[int, float] = {}
        self._changed_indices: set[int] = set()
        self.can_be_traced = True

    def get_fingerprint_parts(self) -> tuple[object, ...]:
        return ()  # floats are traced only in eager calls, so this state cannot affect an enclosing trace

    def should_trace(self, index: int, value: float) -> bool:
        if self._first_values.setdefault(index, value) != value:
            self._changed_indices.add(index)
        return self.can_be_traced and index in self._changed_indices and MIN_MAGNITUDE < abs(value) < MAX_MAGNITUDE


def trace_with_abstract_floats(
    statics: Sequence[object], trace_concrete: Callable[[], Staged], trace_abstract: Callable[[], Staged]
) -> Staged:
    """Return `trace_abstract()` if it provably generalizes `trace_concrete()`, else raise `ConcreteFloatsError`."""
    # A function without a fingerprint is uncacheable, and one that calls `isinstance` may special-case tracers.
    initial_key = ClosureFingerprint(statics).key
    if initial_key is None or id(isinstance) in initial_key:
        raise ConcreteFloatsError
    concrete = trace_concrete()
    # The second trace would leak tracers into any state that the function mutates.
    if ClosureFingerprint(statics).key != initial_key or not _is_self_contained(concrete.jaxpr):
        raise ConcreteFloatsError
    try:
        traced = trace_abstract()
    except Exception as error:  # the same call has just succeeded with concrete values
        raise ConcreteFloatsError from error
    expected, actual = _count_operations(concrete.jaxpr), _count_operations(traced.jaxpr)
    # The 2 of `rate / 2` is a literal only if `rate` is traced. Any other new literal came from the tracer's type.
    extra, new_literals = actual - expected, _count_literals(traced.jaxpr) - _count_literals(concrete.jaxpr)
    is_equivalent = (
        not expected - actual and extra.keys() <= _STABLE_PRIMITIVES and new_literals.total() <= extra.total()
    )
    if not (is_equivalent and concrete.out_tree == traced.out_tree and concrete.out_avals == traced.out_avals):
        raise ConcreteFloatsError
    return traced


def _is_self_contained(jaxpr: Jaxpr) -> bool:
    """Return whether no callback could have captured a float, and no 64-bit scope needs its full precision."""
    dtypes = [getattr(var.aval, "dtype", None) for eqn in walk.walk(jaxpr) for var in eqn.outvars]
    has_64_bit_scope = not jax.enable_x64.value and any(dtype in (np.float64, np.complex128) for dtype in dtypes)
    has_callbacks = any("callback" in eqn.params for eqn in walk.walk(jaxpr))
    return not (has_64_bit_scope or has_callbacks or get_signature(jaxprs.lower_types(jaxpr)).references_user_objects)


def _count_literals(jaxpr: Jaxpr) -> collections.Counter[bytes]:
    operands = [atom for eqn in walk.walk(jaxpr) for atom in eqn.invars]
    results = [atom for eqn in walk.walk(jaxpr) for body in traits.get_subjaxprs(eqn) for atom in body.outvars]
    atoms = [*operands, *results, *jaxpr.outvars]
    return collections.Counter(np.asarray(atom.val).tobytes() for atom in atoms if type(atom) is jaxprs.Literal)


def _count_operations(jaxpr: Jaxpr) -> collections.Counter[object]:
    names = (traits.get_name(eqn) or eqn.primitive for eqn in walk.walk(jaxpr))
    return collections.Counter(name for name in names if name not in _CONVERSION_PRIMITIVES)
