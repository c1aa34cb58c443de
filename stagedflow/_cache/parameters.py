"""Cache keys for equation parameters, and detection of parameters that reference user objects."""

import abc
import dataclasses
import enum
import functools
import types
from collections.abc import Hashable, Iterable

import jax
import numpy as np

from stagedflow._cache.protocols import DefinedCall, get_defined_call
from stagedflow._cache.pure import is_library, is_pure
from stagedflow._compat.jaxprs import JAXPR_TYPES, Jaxpr, as_closed
from stagedflow._compat.runtime import context_free_weak_cache

SCALAR_TYPES = frozenset({type(None), bool, int, str, bytes})
VALUE_TYPES = (*SCALAR_TYPES, np.dtype, enum.Enum)


def strip_jvp_rule(call: DefinedCall, jaxpr: Jaxpr) -> Jaxpr:
    """Return the `call_jaxpr` of a defined primitive without its JVP rule, which references no caller's object."""
    return call.expanded if jaxpr is call.jaxpr else jaxpr


class HasCacheKey(abc.ABC):
    """A parameter that computes its own cache key, after which it references no user object."""

    @abc.abstractmethod
    def get_cache_key(self) -> Hashable: ...


class KeyBuilder:
    """Builds cache keys that are equal only for semantically equal parameters.

    If `references_user_objects` is set, a key contains the `id` of a user object, such as a callback, and is valid
    only while that object is alive.
    """

    references_user_objects = False

    def get_key(self, value: object) -> Hashable:
        value_type: type = type(value)
        if value_type in SCALAR_TYPES or isinstance(value, VALUE_TYPES):
            return value_type, value
        if isinstance(value, JAXPR_TYPES):
            return self.get_jaxpr_key(as_closed(value))
        if isinstance(value, tuple):
            return value_type, *map(self.get_key, value)
        if isinstance(value, HasCacheKey):
            return value_type, value.get_cache_key()
        if isinstance(value, float | complex | np.generic):
            return value_type, np.asarray(value).tobytes()
        if isinstance(value, frozenset | jax.core.ShapedArray | jax.sharding.Mesh | jax.sharding.AbstractMesh):
            return value
        if is_pure(value) or (isinstance(value, type) and is_library(value.__module__)):
            return id(value)
        if callable(value):
            return self._get_callable_key(value)
        # A JAX object with value equality is metadata, such as a sharding or dimension numbers.
        if is_library(value_type.__module__) and value_type.__hash__ not in (None, object.__hash__):
            if hasattr(value, "call_wrapped"):  # a wrapped function, not metadata
                return self.get_identity_key(value)
            return value_type, value, repr(value) if value_type.__name__ in ("FrozenDict", "PyTreeDef") else None
        if value_type.__name__ in ("UnspecifiedValue", "DebugEffect", "OrderedDebugEffect"):
            return value
        return self.get_identity_key(value)

    def get_jaxpr_key(self, jaxpr: Jaxpr) -> Hashable:
        self.references_user_objects |= references_user_objects(jaxpr)
        return id(jaxpr)

    def get_identity_key(self, value: object) -> Hashable:
        self.references_user_objects = True
        return "id", id(value)

    def _get_keys(self, values: Iterable[object]) -> Hashable:
        return tuple(self.get_key(tuple(value.items()) if type(value) is dict else value) for value in values)

    def _get_callable_key(self, f: object) -> Hashable:
        """JAX rewraps a callback in each trace, so wrappers are keyed by the code and cells that they wrap."""
        if isinstance(f, types.FunctionType):
            cells, defaults = f.__closure__ or (), self._get_keys((f.__defaults__, f.__kwdefaults__))
            if is_library(f.__globals__.get("__name__", "")):
                return id(f.__code__), self._get_keys(cell.cell_contents for cell in cells), defaults
            self.references_user_objects |= bool(f.__dict__)
            return id(f.__code__), id(f.__globals__), tuple(map(self.get_identity_key, cells)), defaults
        if isinstance(f, types.MethodType | types.BuiltinMethodType):
            return self.get_identity_key(f.__self__), id(f.__func__) if isinstance(f, types.MethodType) else f.__name__
        if type(f) is functools.partial:
            return "partial", self._get_keys((f.func, f.args, f.keywords))
        if dataclasses.is_dataclass(f) and not isinstance(f, type) and is_library(type(f).__module__):
            return type(f), self._get_keys(getattr(f, field.name) for field in dataclasses.fields(f))
        return self.get_identity_key(f)


@context_free_weak_cache
def references_user_objects(jaxpr: Jaxpr) -> bool:
    """Return whether `jaxpr` references a user object, such as a callback or a custom derivative rule."""
    key_builder = KeyBuilder()
    for eqn in jaxpr.eqns:
        # A definition and its rules live for the whole process, so only the call's arguments matter.
        values: Iterable[object] = eqn.params.values()
        if (call := get_defined_call(eqn)) is not None:
            values = (strip_jvp_rule(call, eqn.params["call_jaxpr"]), call.expanded, *call.params.values())
        for value in values:
            if type(value) not in SCALAR_TYPES:
                key_builder.get_key(tuple(value) if type(value) is list else value)
    return key_builder.references_user_objects or bool(jaxpr.consts)
