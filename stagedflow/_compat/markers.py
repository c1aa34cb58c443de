"""Attaching objects to equations through their name stacks, which every transformation and pass preserves."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import jax
from jax._src.source_info_util import NameStack, Scope, Traceback, Transform, set_name_stack
from jax.extend.core import JaxprEqn as Eqn
from jax.extend.source_info_util import current, current_name_stack

T = TypeVar("T")

# Markers are attached only while this is set. It is part of the key of each of JAX's caches, and so of ours.
is_enabled = jax.make_user_context(False)


class Caller(NamedTuple):
    """The traceback of a call that was inlined."""

    traceback: Traceback | None


class _Marker(NamedTuple):
    """An element of a name stack that adds nothing to its text, and so nothing to the lowered program."""

    value: object

    def wrap(self, stack: list[str]) -> None:
        """JAX calls this to format the name stack."""


def _append_marker(names: NameStack, value: object) -> NameStack:
    return NameStack((*names.stack, _Marker(value)))  # type: ignore[arg-type]


def _get_elements(eqn: Eqn | None) -> Sequence[object]:
    return (current_name_stack() if eqn is None else eqn.source_info.name_stack).stack


def mark_staged_equations(value: object) -> contextlib.AbstractContextManager[None]:
    """Attach `value` to the equations that are staged in this context, but not to those in their bodies."""
    return set_name_stack(_append_marker(current_name_stack(), value))


def remember_caller() -> contextlib.AbstractContextManager[None]:
    """The equations of a jaxpr that is inlined in this context keep the line of its call, besides their own."""
    return mark_staged_equations(Caller(current().traceback)) if is_enabled.value else contextlib.nullcontext()


def mark_equation(eqn: Eqn, value: object) -> Eqn:
    names = _append_marker(eqn.source_info.name_stack, value)
    return eqn.replace(source_info=eqn.source_info.replace(name_stack=names))


def get_markers(kind: type[T], eqn: Eqn | None = None) -> list[T]:
    """Return the values of type `kind` on `eqn`, outermost first. By default, those of the equation being evaluated."""
    return [x.value for x in _get_elements(eqn) if type(x) is _Marker and isinstance(x.value, kind)]


def get_scopes(eqn: Eqn | None = None) -> tuple[str, ...]:
    """Return the `jax.named_scope`s of `eqn` within its jaxpr. By default, the current ones."""
    return tuple(x.name for x in _get_elements(eqn) if isinstance(x, Scope))


def get_transformations(eqn: Eqn | None = None) -> list[str]:
    """Return the names of the transformations that staged `eqn`, such as "vmap". By default, the current ones."""
    return [x.name for x in _get_elements(eqn) if isinstance(x, Transform)]
