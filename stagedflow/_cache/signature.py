"""A structural key that is equal for two jaxprs only if they compute the same function of inputs and constants."""

from collections.abc import Hashable, Sequence

import jax
import numpy as np

from stagedflow._cache.parameters import VALUE_TYPES, KeyBuilder, strip_jvp_rule
from stagedflow._cache.protocols import get_defined_call, is_region
from stagedflow._compat.avals import get_array_type
from stagedflow._compat.jaxprs import JAXPR_TYPES, Atom, Eqn, Jaxpr, Literal, Var, as_closed
from stagedflow._compat.parameters import has_known_parameters
from stagedflow._compat.primitives import get_jax_name, has_compilation_constraints, has_default_context
from stagedflow._compat.runtime import context_free_weak_cache

# Parameters that only transformations read.
_RULE_PARAMETERS = {
    "custom_jvp_call": ("jvp_jaxpr_fun",),
    "custom_vjp_call": ("fwd_jaxpr_thunk", "bwd", "out_trees"),
    "remat2": ("policy",),
}
# Literals in these bodies come from user code, and are lifted to arguments. Those in `jit` are mostly JAX's.
_LIFTABLE_PRIMITIVES = frozenset({"scan", "while", "cond", "remat2", "custom_jvp_call", "custom_vjp_call"})
_64_BIT_DTYPES = frozenset(map(np.dtype, ("int64", "uint64", "float64", "complex128")))


def has_lowering_options(eqn: Eqn) -> bool:
    """Return whether `eqn` is a region with a progress bar, an unrolled while loop or a gradient pair."""
    return "options" in eqn.params and is_region(eqn) and eqn.params["options"].affects_lowering


def _is_inlinable_jit(eqn: Eqn) -> bool:
    is_jit = get_jax_name(eqn.primitive) == "jit" and has_known_parameters(eqn)
    return is_jit and has_default_context(eqn) and not has_compilation_constraints(eqn)


def has_liftable_constants(eqn: Eqn) -> bool:
    """Return whether an executable lifts the constants in the bodies of `eqn` to arguments, and drops its rules."""
    if (call := get_defined_call(eqn)) is not None:
        return call.lowers_as(eqn.params["call_jaxpr"])
    name = get_jax_name(eqn.primitive)
    if name == "jit":
        return bool(get_signature(eqn.params["jaxpr"]).arrays) and _is_inlinable_jit(eqn)
    return (name in _LIFTABLE_PRIMITIVES and has_known_parameters(eqn)) or is_region(eqn)


def is_scalar_literal(atom: Atom, has_64_bits: bool) -> bool:
    """Return whether `atom` is a scalar that can be lifted. One from a 64-bit scope would be truncated."""
    if type(atom) is Var or getattr(atom.aval, "shape", None) != ():
        return False
    dtype = get_array_type(atom).dtype
    return isinstance(dtype, np.dtype) and dtype.itemsize > 0 and (has_64_bits or dtype not in _64_BIT_DTYPES)


def is_counted_loop(eqn: Eqn) -> bool:
    """Return whether `eqn` is a scan without `xs` or `ys`, whose length can therefore be lifted to an argument."""
    if get_jax_name(eqn.primitive) != "scan" or not has_known_parameters(eqn) or eqn.params["unroll"] != 1:
        return False
    if not isinstance(length := eqn.params["length"], int) or length > np.iinfo(np.uint32).max:  # its dtype
        return False
    body = eqn.params["jaxpr"]
    pairs = zip((*eqn.invars, *eqn.outvars), (*body.invars, *body.outvars), strict=True)
    return all(len(getattr(a.aval, "shape", ())) == len(getattr(b.aval, "shape", ())) for a, b in pairs)


class Signature(KeyBuilder):
    """`key` excludes the liftable constants: the scalar `literals`, and the `arrays` that a `jit` captured.

    Both lists are in evaluation order. `specialized_indices` selects the literals that XLA should specialize on,
    such as exponents and divisors.
    """

    def __init__(self, jaxpr: Jaxpr, has_64_bits: bool) -> None:
        self.has_64_bits = has_64_bits
        self.literals: list[np.ndarray] = []
        self.arrays: list[np.ndarray | jax.Array] = list(jaxpr.consts)
        self.specialized_indices: list[int] = []
        self.references_rules = False
        self._bodies: list[Signature] = []  # the current equation's bodies whose constants are not lifted
        var_indices = {var: i for i, var in enumerate((*jaxpr.constvars, *jaxpr.invars))}
        parts: list[Hashable] = [len(self.arrays), *[var.aval for var in var_indices]]
        for eqn in jaxpr.eqns:
            parts += (eqn.primitive, eqn.ctx, len(eqn.invars))
            for i, atom in enumerate(eqn.invars):
                parts.append(self._get_literal_key(atom, eqn, i) if isinstance(atom, Literal) else var_indices[atom])
            if eqn.params:
                parts.append(self._get_parameters_key(eqn))
            for var in eqn.outvars:
                var_indices[var] = len(var_indices)
                parts.append(var.aval)
        parts.append(
            tuple([self._get_literal_key(x) if isinstance(x, Literal) else var_indices[x] for x in jaxpr.outvars])
        )
        self.key = _HashedTuple(tuple(parts))

    def _get_literal_key(self, atom: Literal, user: Eqn | None = None, operand_index: int = 0) -> Hashable:
        if not is_scalar_literal(atom, self.has_64_bits):
            return atom.aval, np.asarray(atom.val).tobytes()
        should_specialize = user is not None and _should_specialize(user, operand_index, atom)
        self._add_literal(np.array(atom.val, get_array_type(atom).dtype), should_specialize)
        return atom.aval

    def _add_literal(self, value: np.ndarray, should_specialize: bool) -> None:
        if should_specialize:
            self.specialized_indices.append(len(self.literals))
        self.literals.append(value)

    def _get_parameters_key(self, eqn: Eqn) -> Hashable:
        params = dict(eqn.params)
        if is_counted_loop(eqn):
            self._add_literal(np.array(params.pop("length"), np.uint32), should_specialize=True)
        is_lifted = has_liftable_constants(eqn)
        if (call := get_defined_call(eqn)) is not None:
            self.references_rules |= any(map(callable, call.params.values()))
            # All lowerings are equivalent to the jaxpr, but value-typed parameters may select among them.
            params["call"] = is_lifted or tuple(
                item for item in call.params.items() if isinstance(item[1], VALUE_TYPES)
            )
            params["call_jaxpr"] = params["call_jaxpr"] if is_lifted else strip_jvp_rule(call, params["call_jaxpr"])
        elif is_lifted:
            for rule in _RULE_PARAMETERS.get(eqn.primitive.name, ()):
                self.references_rules |= params.pop(rule) is not None
        get_key, self._bodies = self._get_lifted_key if is_lifted else self.get_key, []
        key = tuple([(name, get_key(params[name])) for name in sorted(params)])
        # An executable retains the rules of a body that it cannot inline.
        if any([body.references_rules for body in self._bodies]):
            self.references_user_objects |= not (
                _is_inlinable_jit(eqn) or get_jax_name(eqn.primitive) == "custom_linear_solve"
            )
        return key

    def _get_lifted_key(self, value: object) -> Hashable:
        if type(value) is tuple or type(value) is list:
            return tuple(map(self._get_lifted_key, value))
        if not isinstance(value, JAXPR_TYPES):
            return self.get_key(value)
        body = get_signature(as_closed(value))
        self.references_user_objects |= body.references_user_objects
        self.references_rules |= body.references_rules
        self.specialized_indices += [len(self.literals) + i for i in body.specialized_indices]
        self.literals += body.literals
        self.arrays += body.arrays
        return body.key

    def get_jaxpr_key(self, jaxpr: Jaxpr) -> Hashable:
        """Return the key of a body that is compiled with its constants embedded."""
        body = get_signature(jaxpr)
        self._bodies.append(body)
        self.references_user_objects |= body.references_user_objects
        self.references_rules |= body.references_rules
        return body.key, b"".join(map(np.ndarray.tobytes, body.literals)), *map(self.get_identity_key, body.arrays)


def get_signature(jaxpr: Jaxpr) -> Signature:
    return _compute_signature(jaxpr, jax.enable_x64.value)


@context_free_weak_cache
def _compute_signature(jaxpr: Jaxpr, has_64_bits: bool) -> Signature:
    return Signature(jaxpr, has_64_bits)


def _should_specialize(eqn: Eqn, operand_index: int, atom: Literal) -> bool:
    """A heuristic that affects only specialization, so it may safely match a `jit` by its function name."""
    name = get_jax_name(eqn.primitive)
    if name in ("broadcast_in_dim", "pad"):  # a pass matches the zero arrays that autodiff creates
        return operand_index == (name == "pad") and not atom.val
    name = eqn.params["name"] if name == "jit" else name
    if name in ("div", "rem", "remainder", "floor_divide", "divmod"):
        return operand_index == 1 and get_array_type(atom).dtype.kind in "iu"
    return operand_index == 1 and name in ("pow", "_power")


class _HashedTuple:
    """A nested tuple with a cached hash."""

    __slots__ = ("_hash", "_parts")

    def __init__(self, parts: Sequence[Hashable]) -> None:
        self._parts, self._hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _HashedTuple) and self._hash == other._hash and self._parts == other._parts
