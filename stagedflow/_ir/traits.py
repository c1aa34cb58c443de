"""Legality queries for equations. The answer is negative unless the primitive, types and context are allow-listed.

A query that accepts a jaxpr as well as an equation applies to every nested equation.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from stagedflow._compat import jaxprs, primitives
from stagedflow._compat.avals import ShapedArray, get_array_type
from stagedflow._compat.effects import get_used_axis_names
from stagedflow._compat.jaxprs import Aval, Eqn, Jaxpr
from stagedflow._compat.parameters import has_known_parameters
from stagedflow._compat.primitives import get_subjaxprs
from stagedflow._compat.runtime import weak_cache
from stagedflow._ir.trait_table import TABLE, UNKNOWN, InternalPrimitive, Kind, Traits

# Arithmetic in these is exact or rounds as IEEE 754 specifies, regardless of XLA's fusion.
_FULL_PRECISION_TYPES = frozenset(
    map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8", "c8", "c16"])
)
_64_BIT_TYPES = frozenset(map(np.dtype, ["i8", "u8", "f8", "c16"]))
# Threefry's and Philox's. Only these give the same draws on every platform, regardless of batching.
PORTABLE_KEYS = ("key<fry>", "key<fry4>", "key<phx2>", "key<phx4>")
_SEQUENTIAL = ("sequential", "sequential_unrolled")


def get_name(eqn: Eqn) -> str:
    """Return the key of `eqn` in the table, or "" if it has none or has an unknown parameter.

    Compare this, and never `primitive.name`.
    """
    name = primitives.get_jax_name(eqn.primitive)
    if name == "call_hi_primitive":
        name = primitives.unpack_high_primitive(eqn)[0]
    elif name is None and "call_jaxpr" in eqn.params:  # a defined primitive is a region with rules of its own
        name = "region" if eqn.primitive.name == "region" or hasattr(eqn.params.get("call"), "definition") else None
    elif name is None and isinstance(eqn.primitive, InternalPrimitive):
        name = eqn.primitive.name
    return name if name in TABLE and has_known_parameters(eqn) else ""


def get_traits(eqn: Eqn) -> Traits:
    """Return the traits of `eqn`, adjusted for its parameters. They do not cover its bodies."""
    name, params = get_name(eqn), eqn.params
    row = TABLE.get(name, UNKNOWN)
    if name in ("pure_callback", "ffi_call") and params["vmap_method"] not in _SEQUENTIAL:
        return dataclasses.replace(row, is_batch_separable=False)
    if name.startswith(("random_", "raw_bits")) and row.kind is not Kind.FREE and not _has_portable_keys(eqn):
        return dataclasses.replace(row, is_batch_separable=False)
    if name == "device_put" and all(device is None for device in params["devices"]):
        return dataclasses.replace(row, is_pinned=False)
    if name == "jit" and primitives.has_compilation_constraints(eqn):
        return dataclasses.replace(row, is_pinned=True)
    if name == "region" and getattr(params.get("options"), "progress", None) is not None:
        return dataclasses.replace(row, is_pinned=True)
    return row


def get_kind(eqn: Eqn) -> Kind:
    return TABLE.get(get_name(eqn), UNKNOWN).kind


def _get_avals(eqn: Eqn) -> list[Aval]:
    return [atom.aval for atom in (*eqn.invars, *eqn.outvars)]


def _get_array_types(eqn: Eqn) -> list[ShapedArray]:
    return list(map(get_array_type, _get_avals(eqn)))


def _has_portable_keys(eqn: Eqn) -> bool:
    keys = [aval.dtype for aval in _get_array_types(eqn) if jnp.issubdtype(aval.dtype, jax.dtypes.prng_key)]
    return all(str(dtype) in PORTABLE_KEYS for dtype in keys)


def is_call(eqn: Eqn) -> bool:
    """Return whether `eqn` runs one jaxpr once on its operands. It may still have custom rules or a placement."""
    return get_callee(eqn) is not None


def get_callee(eqn: Eqn) -> Jaxpr | None:
    """Return the callee of a call, which takes exactly its operands. None for other equations."""
    key = TABLE.get(get_name(eqn), UNKNOWN).calls
    return jaxprs.as_closed(eqn.params[key]) if key in eqn.params else None


def is_low_precision(aval: Aval) -> bool:
    """Return whether `aval` has less precision than XLA computes in, so that its rounding depends on fusion."""
    dtype = getattr(aval, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype not in _FULL_PRECISION_TYPES and dtype != jax.dtypes.float0


def changes_precision(eqn: Eqn) -> bool:
    """Return whether `eqn` has a low-precision type or changes a float's precision, which its derivative reverses."""
    avals = _get_array_types(eqn)
    if any(map(is_low_precision, avals)) or get_name(eqn) == "reduce_precision":
        return True
    if get_name(eqn) not in ("convert_element_type", "dot_general"):
        return False
    return len({jnp.finfo(aval.dtype).bits for aval in avals if jnp.issubdtype(aval.dtype, jnp.inexact)}) > 1


def is_plain_type(aval: Aval) -> bool:
    """Return whether code can be generated for `aval`: an unsharded array of a dtype that JAX's settings allow."""
    if type(aval) is not ShapedArray or not primitives.is_in_device_memory(aval):
        return False
    spec = aval.sharding.spec
    if spec.unreduced or spec.reduced or any(spec):
        return False
    if isinstance(aval.dtype, np.dtype):
        return aval.dtype not in _64_BIT_TYPES or jax.config.jax_enable_x64
    return jnp.issubdtype(aval.dtype, jax.dtypes.prng_key)


def is_plain(eqn: Eqn) -> bool:
    """Return whether `eqn` itself is known and not pinned, has plain types or Refs of them, and no special context."""
    types = (getattr(aval, "inner_aval", aval) for aval in _get_avals(eqn))
    return not get_traits(eqn).is_pinned and primitives.has_default_context(eqn) and all(map(is_plain_type, types))


def is_rewritable(eqn: Eqn, exactly: bool = False) -> bool:
    """Return whether `eqn` itself may be replaced: it is plain and pure, with full precision and static shapes.

    Low-precision types are allowed if the replacement computes `exactly` the same results.
    """
    is_static = all(isinstance(n, int) for aval in _get_avals(eqn) for n in getattr(aval, "shape", ()))
    if not (
        is_plain(eqn)
        and get_traits(eqn).pure
        and not eqn.effects
        and is_static
        and (exactly or not changes_precision(eqn))
    ):
        return False
    # On an explicit mesh, even arrays that are not sharded must agree on the mesh in ways that differ by primitive.
    meshes = (jax.sharding.get_abstract_mesh(), *(aval.sharding.mesh for aval in _get_array_types(eqn)))
    return not any(mesh.explicit_axes for mesh in meshes)


def _apply_recursively(predicate: Callable[[Eqn], bool]) -> Callable[[Eqn | Jaxpr], bool]:
    @weak_cache
    def query_jaxpr(jaxpr: Jaxpr) -> bool:
        return all(map(query, jaxpr.eqns))

    @functools.wraps(predicate)
    def query(node: Eqn | Jaxpr) -> bool:
        if isinstance(node, jaxprs.JAXPR_TYPES):
            return query_jaxpr(node)
        return predicate(node) and all(map(query_jaxpr, get_subjaxprs(node)))

    return query


@_apply_recursively
def is_speculatable(eqn: Eqn) -> bool:
    """Return whether extra executions, on any operands, are unobservable. See also `has_custom_derivatives`."""
    traits = get_traits(eqn)
    return traits.pure and traits.total and not eqn.effects and all(type(x) is ShapedArray for x in _get_avals(eqn))


@_apply_recursively
def is_hoistable(eqn: Eqn) -> bool:
    """Return whether `eqn` is speculatable and may also move out of a loop or a branch."""
    return is_speculatable(eqn) and is_plain(eqn)


@_apply_recursively
def can_reorder_batch(eqn: Eqn) -> bool:
    """Return whether batch elements may be reordered or dropped without affecting the others."""
    return get_traits(eqn).is_batch_separable and is_plain(eqn) and not get_used_axis_names(eqn)


@_apply_recursively
def _has_known_rules(eqn: Eqn) -> bool:
    name = get_name(eqn)
    if name != "custom_jvp_call" or primitives.has_jax_rule(eqn):
        return name not in ("", "custom_vjp_call")
    # A rule from `defjvps` does not identify its author, so its jaxpr is inspected. It calls the primal function.
    rule = primitives.trace_jvp_rule(eqn) if primitives.is_jax_function(eqn) else None

    def is_known(inner: Eqn) -> bool:
        is_primal = get_name(inner) == name and primitives.is_jax_function(inner)
        return is_primal or (is_hoistable(inner) and _has_known_rules(inner))

    return rule is not None and all(map(is_known, rule.eqns))


def has_custom_derivatives(node: Eqn | Jaxpr) -> bool:
    """Return whether differentiating `node` may run other code, such as a loop or a callback in a custom rule."""
    return not _has_known_rules(node)
