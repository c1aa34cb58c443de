"""Running a jaxpr outside `jit`, with one executable for all jaxprs that differ only in their scalars."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import chain
from typing import cast

import jax
import numpy as np
from jax import Array

from stagedflow._cache.bounded_cache import BoundedCache
from stagedflow._cache.signature import (
    Signature,
    get_signature,
    has_liftable_constants,
    has_lowering_options,
    is_counted_loop,
    is_scalar_literal,
)
from stagedflow._compat import jaxprs, markers
from stagedflow._compat.avals import convert_dtype, get_array_type, typeof
from stagedflow._compat.jaxprs import Eqn, Jaxpr, Literal, Primitive, Value
from stagedflow._compat.runtime import get_trace_context, is_eager, is_jit_disabled
from stagedflow._compat.tracebacks import get_source_line
from stagedflow._ir import inlining, sites, source_lines, traits, walk
from stagedflow._ir.lists import split_list
from stagedflow._ir.options import DEFAULTS, Options
from stagedflow._ir.region import bind_region, region_p
from stagedflow._ir.scan_as_while import scan_as_while
from stagedflow._ir.stepwise import run_stepwise
from stagedflow._ir.views import Scan, view

MAX_EXECUTABLES = 512


def _put_on_device(constant: np.ndarray | Array) -> Array:
    if isinstance(constant, Array):
        return constant
    with jax.transfer_guard("allow"):  # lax embeds constants in the executable, so no transfer guard applies
        return jax.device_put(constant)


@dataclasses.dataclass(eq=False)
class _Executable:
    """`function` takes one array of scalars for each dtype, the signature's arrays, and then the jaxpr's inputs."""

    function: Callable[..., list[Array]]
    specialized: dict[int, bytes]  # the scalars that are compile-time constants
    groups: list[list[int]]  # the indices of the others, by dtype
    # A retraced body usually has the same scalars as before.
    cached_packs: tuple[bytes, list[Array]] | None = None

    def pack_scalars(self, literals: Sequence[np.ndarray]) -> list[Array]:
        content, cached_packs = b"".join(map(np.ndarray.tobytes, literals)), self.cached_packs
        if cached_packs is None or cached_packs[0] != content:
            packs = [_put_on_device(np.array([literals[i] for i in group])) for group in self.groups]
            cached_packs = self.cached_packs = content, packs
        return cached_packs[1]


_lru_cache = BoundedCache[_Executable]("stagedflow executables", MAX_EXECUTABLES)
# An executable that holds a callback is cached only while a user's object references it.
_weak_cache: weakref.WeakValueDictionary[Hashable, _Executable] = weakref.WeakValueDictionary()


class Runner:
    """A region or defined primitive, compiled for concrete arrays. It references no custom derivative rule."""

    __slots__ = ("__weakref__", "_constants", "_executable")

    def __init__(self, body: Jaxpr, primitive: Primitive = region_p, **params: Options) -> None:
        # The call equation is kept only if it affects the lowering.
        keeps_call = primitive is not region_p or params.get("options", DEFAULTS).affects_lowering
        program = jaxprs.trace_primitive(primitive, body.in_avals, call_jaxpr=body, **params) if keeps_call else body
        signature = get_signature(jaxpr := jaxprs.lower_types(program))
        key: tuple[Hashable, ...] = signature.key, get_trace_context()
        literals = signature.literals
        if jax.debug_nans.value or jax.debug_infs.value:  # otherwise an error would name the first program's line
            key += tuple(map(get_source_line, walk.walk(jaxpr)))
        if sites.is_tracking():  # each line has sites of its own
            equation_lines = (tuple(source_lines.iterate_equation_lines(eqn)) for eqn in walk.walk(jaxpr) if view(eqn))
            key += (source_lines.find_current_user_line(), markers.get_scopes(), *equation_lines)
        executable = _weak_cache.get(key) if signature.references_user_objects else _lru_cache.get(key)
        if executable is None or any(literals[i].tobytes() != value for i, value in executable.specialized.items()):
            # Exponents and divisors are specialized until one of them changes.
            executable = _build_executable(
                jaxpr, signature, signature.specialized_indices if executable is None else ()
            )
            if signature.references_user_objects:
                _weak_cache[key] = executable
            else:
                _lru_cache.put(key, executable)
        self._executable = executable
        self._constants = [*executable.pack_scalars(literals), *map(_put_on_device, signature.arrays)]

    def __call__(self, *args: Value) -> list[Array]:
        if is_jit_disabled():
            with jax.disable_jit(False):
                return self(*args)
        return self._executable.function(*self._constants, *args)


_runners: weakref.WeakKeyDictionary[Jaxpr, dict[Hashable, Runner]] = weakref.WeakKeyDictionary()


def run_eagerly(primitive: Primitive, *args: Value, call_jaxpr: Jaxpr, **params: Options) -> list[Array]:
    """The `impl` rule of the region and of each defined primitive."""
    if getattr(params.get("call"), "jaxpr", None) is call_jaxpr:  # its runner would keep the key alive
        return Runner(call_jaxpr, primitive, **params)(*args)
    runners, key = _runners.setdefault(call_jaxpr, {}), (primitive, params.get("options"))
    if key not in runners:
        runners[key] = Runner(call_jaxpr, primitive, **params)
    return runners[key](*args)


def run_control_flow(primitive: Primitive, *args: Value, **params: object) -> list[Array]:
    """Run one of lax's own primitives. The runner lives as long as the first of its jaxprs, and holds none of them."""
    avals, leaves = tuple(map(typeof, args)), jax.tree.leaves(params)
    first_body, *other_bodies = (x for x in leaves if isinstance(x, jaxprs.JAXPR_TYPES))
    other_params = tuple(x for x in leaves if not isinstance(x, jaxprs.JAXPR_TYPES))
    key = primitive, avals, tuple(map(weakref.ref, other_bodies)), other_params, get_trace_context()
    runners = _runners.setdefault(cast(Jaxpr, first_body), {})
    if key not in runners:
        runners[key] = Runner(jaxprs.trace_primitive(primitive, avals, **params))
    return runners[key](*args)


def _build_executable(jaxpr: Jaxpr, signature: Signature, specialized_indices: Sequence[int]) -> _Executable:
    by_dtype: dict[np.dtype, list[int]] = {}
    specialized = {i: signature.literals[i].tobytes() for i in specialized_indices}
    for i, literal in enumerate(signature.literals):
        if i not in specialized:
            by_dtype.setdefault(literal.dtype, []).append(i)
    groups = list(by_dtype.values())

    def run_with_constants(*args: Array) -> list[Array]:
        packs, arrays, inputs = split_list(args, len(groups), len(signature.arrays))
        scalars = dict(zip(chain(*groups), chain(*map(jax.numpy.unstack, packs)), strict=True))
        return _run_lifted(signature, map(scalars.get, range(len(signature.literals))), iter(arrays), jaxpr, *inputs)

    packs = [typeof(np.empty(len(group), dtype)) for dtype, group in by_dtype.items()]
    avals = [*packs, *map(typeof, signature.arrays), *jaxpr.in_avals]
    lifted = jaxprs.trace_closed(run_with_constants, avals, jaxpr.debug_info.with_unknown_names())

    def control_flow(*args: Value) -> list[Array]:
        # Under `jax_debug_nans`, JAX calls this again outside the trace to find the operation that failed.
        return run_stepwise(lifted, *args) if is_eager() else bind_region(lifted, *args)

    return _Executable(jax.jit(control_flow), specialized, groups)


def _run_lifted(
    signature: Signature, scalars: Iterator[Array | None], arrays: Iterator[Array], jaxpr: Jaxpr, *args: Value
) -> list[Array]:
    """Evaluate `jaxpr`, with its constants from `arrays` and its literals from `scalars`. None keeps a literal."""
    run = functools.partial(_run_lifted, signature, scalars, arrays)

    def read_literal(atom: Literal) -> Value:
        value = next(scalars) if is_scalar_literal(atom, signature.has_64_bits) else None
        aval = get_array_type(atom)
        return atom.val if value is None else convert_dtype(value, aval.dtype, aval.weak_type)

    def lift_equation(eqn: Eqn, inputs: list[Array]) -> Sequence[Array] | None:
        body = inlining.get_inlinable_body(eqn)
        if not has_liftable_constants(eqn):
            return None if body is None else inlining.run_inlined(body, *inputs)
        if has_lowering_options(eqn):
            inner, consts = jaxprs.trace_flat(lambda: run(eqn.params["call_jaxpr"], *inputs), [])
            return eqn.primitive.bind(*consts, **{**eqn.params, "call_jaxpr": inner})
        length = next(scalars) if is_counted_loop(eqn) else None
        if (control := view(eqn, inputs)) is None:
            return run(body or traits.get_subjaxprs(eqn)[0], *inlining.prepare_call_inputs(eqn, inputs))
        control = control.map_bodies(run)
        if isinstance(control, Scan) and length is not None:
            return scan_as_while(control, trip_count=length).bind()[1:]
        return control.bind()

    if jaxpr.consts:
        args = (*(next(arrays) for _ in jaxpr.consts), *args)
        jaxpr = jaxprs.convert_constants_to_inputs(jaxpr)
    return walk.evaluate(jaxpr, args, lift_equation, read_literal)
