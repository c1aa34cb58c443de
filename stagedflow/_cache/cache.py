"""The trace cache: a trace is reused while the closure fingerprint of its functions is unchanged.

An entry that references no user object is shared by all functions with the same code and captured values, so a new
lambda is not retraced. Any other entry is keyed by its function objects, and is evicted when one is garbage-collected.
"""

import dataclasses
import enum
import functools
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
from jax import Array

from stagedflow._cache import pure
from stagedflow._cache.bounded_cache import BoundedCache, GCClearedCache
from stagedflow._cache.fingerprint import ClosureFingerprint, FingerprintProvider
from stagedflow._compat.avals import Ref, Tracer
from stagedflow._compat.jaxprs import Aval
from stagedflow._compat.runtime import JitFunction, get_trace_context
from stagedflow.tree._structure import Node, Structure

V = TypeVar("V")

CAPACITY = 1024
# The total size of copied NumPy arrays and of arrays created during tracing.
MAX_BYTES = 16 << 20
# A fingerprint that fails after more than MAX_CHEAP_FAILURE_SIZE values is skipped for BACKOFF_CALL_COUNT calls.
MAX_CHEAP_FAILURE_SIZE, BACKOFF_CALL_COUNT = 50, 64

_VALUE_TYPES = (int, str, type(None), float, bytes, enum.Enum, np.dtype, type)
# A value, and for each constant either an array or an index into `identity_objects`.
Entry = tuple[Any, Sequence[int | Array]]
_trace_cache = BoundedCache[Entry]("stagedflow traces", CAPACITY, MAX_BYTES * 3 // 4)
_cyclic_trace_cache = GCClearedCache[Entry](
    "stagedflow traces that reference their own function", CAPACITY, MAX_BYTES // 4
)
_backoff_counters = BoundedCache[Iterator[int]]("stagedflow fingerprint backoff", CAPACITY)


@dataclasses.dataclass(frozen=True)
class TraceResult(Generic[V]):
    """The result of tracing: `value`, and the `consts` that it captured.

    `trees` are the structures in `value`, and `references_user_objects` is whether `value` references user objects.
    """

    value: V
    consts: Sequence[Array]
    trees: Sequence[Structure]
    references_user_objects: bool


def get_or_trace(
    mode: str, statics: Sequence[object], avals: Sequence[Aval], trace: Callable[[], TraceResult[V]]
) -> tuple[V, Sequence[Array]]:
    """Return the value and constants of `trace()`, which must depend only on `mode`, `avals` and `statics`."""
    if (fingerprint := _compute_fingerprint(statics)) is not None:
        key = (mode, fingerprint.key, tuple(avals), get_trace_context())
        if (
            entry := _trace_cache.get(key)
            or _trace_cache.get(owner_key := _make_owner_key(key, statics, fingerprint))
            or _cyclic_trace_cache.get(owner_key)
        ):
            value, sources = entry
            return value, [
                fingerprint.identity_objects[source] if isinstance(source, int) else source for source in sources
            ]

    traced = trace()
    is_cached = fingerprint is not None and _insert_trace(traced, key, statics, fingerprint)
    if not is_cached and traced.references_user_objects and mode == "eager":
        # Executables that reference user objects are cached weakly. Keep this one alive for the next trace.
        owners = _find_owners(statics)
        _select_cache(traced, owners).put(("latest", *map(id, owners)), (traced.value, ()), owners)
    return traced.value, traced.consts


def _insert_trace(
    traced: TraceResult, key: Hashable, statics: Sequence[object], fingerprint: ClosureFingerprint
) -> bool:
    """Cache `traced` and return True, unless it is uncacheable or tracing mutated the state that `statics` reach."""
    sources = _find_const_sources(traced.consts, fingerprint)
    if (
        sources is None
        or not all(_has_value_semantics(tree.root) for tree in traced.trees)
        or ClosureFingerprint(statics).key != fingerprint.key
    ):
        return False
    entry, created_arrays = (traced.value, sources), [source for source in sources if type(source) is not int]
    nbytes = fingerprint.nbytes + sum(getattr(array, "nbytes", 0) for array in created_arrays)
    if not traced.references_user_objects and all(isinstance(array, np.ndarray) for array in created_arrays):
        _trace_cache.put(key, entry, fingerprint.identity_objects, nbytes)
    else:
        owners = _find_owners(statics)
        _select_cache(traced, owners).put(
            _make_owner_key(key, statics, fingerprint), entry, [*fingerprint.identity_objects, *owners], nbytes
        )
    return True


def _compute_fingerprint(statics: Sequence[object]) -> ClosureFingerprint | None:
    """Return the fingerprint of `statics`, or None if it fails or is in backoff after an expensive failure."""
    backoff = _backoff_counters.entries and _backoff_counters.get(tuple(map(id, _find_owners(statics))))
    if backoff and next(backoff, None) is not None:
        return None
    fingerprint = ClosureFingerprint(statics)
    if fingerprint.key is None and fingerprint.size > MAX_CHEAP_FAILURE_SIZE:
        owners = _find_owners(statics)
        _backoff_counters.put(tuple(map(id, owners)), iter(range(BACKOFF_CALL_COUNT)), owners)
    return None if fingerprint.key is None else fingerprint


def _select_cache(traced: TraceResult, owners: Sequence[object]) -> BoundedCache[Entry]:
    """Select a cache. A trace references an object whose method is a callback or a derivative rule, forming a cycle."""
    are_functions = all(isinstance(f, types.FunctionType | functools.partial | JitFunction) for f in owners)
    return _trace_cache if are_functions or not traced.references_user_objects else _cyclic_trace_cache


def _find_callables(statics: Sequence[object]) -> list[object]:
    return [f for static in statics for f in (static if type(static) is tuple else (static,)) if callable(f)]


def _find_owners(statics: Sequence[object]) -> list[object]:
    """Return the objects whose collection evicts an entry. A bound method is temporary, so its `__self__` is used."""
    functions = [f for f in _find_callables(statics) if not isinstance(f, FingerprintProvider)]
    return [f.__self__ if isinstance(f, types.MethodType) else f for f in functions]


def _make_owner_key(key: Hashable, statics: Sequence[object], fingerprint: ClosureFingerprint) -> Hashable:
    methods = {id(f) for f in _find_callables(statics) if isinstance(f, types.MethodType)}
    return key, tuple(identity for identity in fingerprint.visited if identity not in methods)


def _find_const_sources(consts: Sequence[Array], fingerprint: ClosureFingerprint) -> list[int | Array] | None:
    """Return each constant's index in `identity_objects`, or the array itself if tracing created it."""
    indices = {id(value): i for i, value in enumerate(fingerprint.identity_objects)}
    sources: list[int | Array] = []
    for const in consts:
        if isinstance(const, np.ndarray):
            # JAX stores a view that aliases the original. `copy` preserves the subclass that carries its type.
            sources.append(const.copy())
        elif id(const) in indices:
            sources.append(indices[id(const)])
        elif isinstance(const, Tracer | Ref):
            return None
        else:
            sources.append(const)
    return sources


def _has_value_semantics(value: object) -> bool:
    """Return whether a structure contains only values that are interchangeable with any equal value."""
    if isinstance(value, Node):
        keys = () if value.is_registered else value.keys
        return _has_value_semantics((value.aux, *keys, *value.children))
    if isinstance(value, tuple):
        return all(_has_value_semantics(item) for item in value if type(item) not in _VALUE_TYPES)
    return isinstance(value, _VALUE_TYPES) or pure.is_pure(value)
