"""Guards that cheaply verify that an extension author's code is unchanged.

Such code usually reaches only other code and constants, which change only when a name is rebound. It is fingerprinted
once, and later calls check the recorded bindings. Code that reaches mutable state is fingerprinted on every call.
"""

import functools
import itertools
import operator
import types
from collections.abc import Callable
from typing import Generic, TypeVar

from jax.extend.core import Primitive

from stagedflow._cache.fingerprint import ClosureFingerprint, FingerprintProvider

Code = TypeVar("Code")

_versions = itertools.count()


class _BindingGuards(ClosureFingerprint):
    """A fingerprint that records a getter and the current value for each name that it looks up."""

    def __init__(self, code: object) -> None:
        self.version = next(_versions)
        self.has_mutable_state = False
        self._getters: list[Callable[[], object]] = []
        self._values: list[object] = []
        super().__init__((code,))

    def check_guards(self) -> bool:
        return all(map(operator.is_, map(operator.call, self._getters), self._values))

    def _add_guard(self, getter: Callable[..., object], *args: object) -> None:
        self._getters.append(functools.partial(getter, *args))
        self._values.append(getter(*args))

    def _look_up(self, scope: dict[str, object], name: str, default: object) -> object:
        self._add_guard(scope.get, name)
        return scope.get(name, default)

    def _visit_object(self, value: object) -> None:
        if isinstance(value, GuardedCode):
            return self._visit_values((value.code,))
        if isinstance(value, types.FunctionType):
            for name in ("__code__", "__defaults__", "__kwdefaults__"):
                self._add_guard(getattr, value, name)
            for cell in value.__closure__ or ():
                self._add_guard(getattr, cell, "cell_contents")
            for scope in (value.__dict__, value.__kwdefaults__ or {}):
                for name in scope:
                    self._add_guard(scope.get, name)
        elif not isinstance(value, FingerprintProvider | Primitive):
            self.has_mutable_state = True
        super()._visit_object(value)


class GuardedCode(FingerprintProvider, Generic[Code]):
    """Represents `code` in a cache key, by a version number while its guards hold."""

    def __init__(self, code: Code) -> None:
        self.code = code
        self._guards: _BindingGuards | None = None
        self._has_mutable_state = False

    def get_fingerprint_parts(self) -> tuple[object, ...]:
        if self._has_mutable_state:
            return (self.code,)
        try:
            if (guards := self._guards) is None or not guards.check_guards():
                guards = _BindingGuards(self.code)
        except ValueError:  # an empty closure cell
            return (self.code,)
        if guards.key is None or guards.has_mutable_state:
            self._guards, self._has_mutable_state = None, True
            return (self.code,)
        self._guards = guards
        return (guards.version,)
