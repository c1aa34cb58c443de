"""The equations that a kernel may hold, as far as their jaxpr tells. `codegen.operations` lists StableHLO's."""

import jax.numpy as jnp
import numpy as np

from stagedflow._compat.avals import get_array_type
from stagedflow._compat.jaxprs import Aval, Eqn, Jaxpr
from stagedflow._compat.parameters import find_unknown_parameters
from stagedflow._compat.primitives import has_default_context
from stagedflow._compat.runtime import weak_cache
from stagedflow._compiler.frontend.library.replacements import REPLACEMENTS
from stagedflow._compiler.kernel import kernel_p
from stagedflow._ir import equinox, sites, source_lines, traits
from stagedflow._ir.trait_table import TABLE, Kind

# Library routines whose lowering is plain StableHLO on every platform, the CPU included.
_PORTABLE_ROUTINES = frozenset(
    [
        *("reduce", "polygamma", "zeta", "igamma", "igammac", "igamma_grad_a", "regularized_incomplete_beta"),
        *("random_gamma", "random_gamma_grad", "random_poisson", "numpy_function"),
        *("bcoo_dot_general", "bcoo_transpose"),
    ]
)
HAS_INNER_KERNEL = "a part of each step is a kernel of its own"
# On arrays that are not sharded, these do nothing inside a kernel.
_NO_OPS = ("optimization_barrier", "reshard")
_16_BIT_FLOATS = (np.dtype(np.float16), np.dtype(jnp.bfloat16))
# An index within one batch element has 32 bits.
_MAX_ELEMENTS = 2**31 - 1
_MAX_DESCRIBED_OPERANDS = 3


def _is_supported_type(aval: Aval) -> bool:
    if not traits.is_plain_type(aval) or not all(isinstance(n, int) for n in getattr(aval, "shape", [None])):
        return False
    if not isinstance((array := get_array_type(aval)).dtype, np.dtype):
        return str(array.dtype) in traits.PORTABLE_KEYS
    return (not traits.is_low_precision(aval) or array.dtype in _16_BIT_FLOATS) and array.size <= _MAX_ELEMENTS


def _get_forbidden_site(eqn: Eqn) -> sites.Site | None:
    site = sites.get_site(eqn) if sites.overrides.value and eqn.primitive.name in ("scan", "while", "cond") else None
    return site if site is not None and site.is_forbidden else None


def is_supported(eqn: Eqn, may_expand: bool = False) -> bool:
    properties, name = traits.get_traits(eqn), traits.get_name(eqn)
    if equinox.get_error_callback_name(eqn) or (may_expand and equinox.get_equinox_name(eqn)):
        return not eqn.effects
    if (
        eqn.effects
        or _get_forbidden_site(eqn)
        or not properties.pure
        or not has_default_context(eqn)
        or (properties.is_pinned and name not in _NO_OPS)
    ):
        return False
    has_lowering = properties.kind is not Kind.LIBRARY or name in _PORTABLE_ROUTINES or eqn.primitive in REPLACEMENTS
    if properties.kind is Kind.OTHER or not has_lowering:
        return False
    return all(_is_supported_type(atom.aval) for atom in (*eqn.invars, *eqn.outvars))


def describe_operation(eqn: Eqn, aval: Aval | None = None) -> str:
    """Return text such as `dot_general of float32[8,8], float32[8] at model.py:12`. `aval` replaces the operands."""
    avals = [atom.aval for atom in eqn.invars[:_MAX_DESCRIBED_OPERANDS]] if aval is None else [aval]
    types = ", ".join(x.str_short() for x in avals)
    return f"{eqn.primitive.name}{' of ' if types else ''}{types}{source_lines.describe_equation_line(eqn)}"


def describe_unsupported(eqn: Eqn) -> str:
    if eqn.primitive is kernel_p:
        return HAS_INNER_KERNEL
    if eqn.primitive.name in TABLE and (unknown := find_unknown_parameters(eqn.primitive, eqn.params)):
        return f"its {eqn.primitive.name} has an unknown parameter, {min(unknown)}"
    if (site := _get_forbidden_site(eqn)) is not None:
        return site.describe_prohibition()
    aval = next((atom.aval for atom in (*eqn.invars, *eqn.outvars) if not _is_supported_type(atom.aval)), None)
    return f"{describe_operation(eqn, aval)} cannot be part of one. Move it out of the loop"


@weak_cache
def find_unsupported_reason(jaxpr: Jaxpr, may_expand: bool = False) -> str | None:
    """Describe the first and innermost equation that no kernel can hold.

    Before `flatten`, Equinox's primitives are supported if the caller `may_expand` them.
    """
    for eqn in jaxpr.eqns:
        for body in traits.get_subjaxprs(eqn):
            if (reason := find_unsupported_reason(body, may_expand)) is not None:
                return reason
        if not is_supported(eqn, may_expand):
            return describe_unsupported(eqn)
    return None if all(map(_is_supported_type, jaxpr.in_avals)) else "an operand has a type that a kernel cannot take"
