"""The interfaces through which upper layers describe their primitives and objects to the cache."""

from collections.abc import Mapping
from typing import Protocol

from stagedflow._compat.interpreters import transparent_primitives
from stagedflow._compat.jaxprs import Eqn, Jaxpr, Primitive

_region_primitives: set[Primitive] = set()


class DefinedCall(Protocol):
    """The `call` parameter of a defined primitive's equation."""

    @property
    def params(self) -> Mapping[str, object]:
        """The keyword arguments of the call."""

    @property
    def jaxpr(self) -> Jaxpr:
        """The equation's `call_jaxpr` before any transformation."""

    @property
    def expanded(self) -> Jaxpr:
        """`jaxpr` without the custom JVP rule around it."""

    def lowers_as(self, jaxpr: Jaxpr) -> bool:
        """Return whether the equation lowers to `jaxpr` on every platform."""


def register_region_primitive(primitive: Primitive) -> None:
    """Declare that `primitive` computes its `call_jaxpr`, so constants in that jaxpr may be lifted to arguments."""
    _region_primitives.add(primitive)


def is_region(eqn: Eqn) -> bool:
    return eqn.primitive in _region_primitives


def get_defined_call(eqn: Eqn) -> DefinedCall | None:
    """Return the `call` parameter if `eqn` binds a defined primitive, else None."""
    return eqn.params.get("call") if eqn.primitive in transparent_primitives else None
