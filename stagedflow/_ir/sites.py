"""Sites: the loops and branches of a program, as `explain` lists them and as kernel overrides select them.

They exist only while a program is observed or has overrides. `_passes.site_labels` then attaches one to each control
flow equation just before lowering, and the passes write to it what they did.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
from collections.abc import Hashable, Iterator
from typing import Literal, NamedTuple, TypeVar

import jax

from stagedflow._compat import markers
from stagedflow._compat.jaxprs import Eqn

T = TypeVar("T")
Kind = Literal["scan", "while", "cond"]
GradientPass = Literal["forward", "backward"]


class Override(NamedTuple):
    """One argument of `force_kernels`, or of `forbid_kernels`."""

    selector: str
    is_forced: bool


# Both are part of the key of each of JAX's caches, and so of ours.
overrides = jax.make_user_context(())
# A function that is called with the name and the root site of each program that is lowered.
observer = jax.make_user_context(None)


def is_tracking() -> bool:
    return markers.is_enabled.value


@dataclasses.dataclass(frozen=True)
class PassResult:
    """What one pass did to a loop or branch.

    Args:
        name: The name of the pass, as `disable_passes` takes it.
        is_applied: Whether the pass changed the program.
        detail: What it changed, or why it did not.
    """

    name: str
    is_applied: bool
    detail: str = ""


@dataclasses.dataclass(eq=False)
class Notes:
    """What passes and rules report. Before lowering there is no site, so these are a marker of their own."""

    results: list[PassResult] = dataclasses.field(default_factory=list)
    saved_bytes: int | None = None


class Position(NamedTuple):
    """Where an equation is in the user's program."""

    line: str = ""
    # The line in the library that the user's line calls, if the equation is that library's.
    library_line: str = ""
    scopes: tuple[str, ...] = ()
    gradient_pass: GradientPass | None = None


@dataclasses.dataclass(eq=False)
class Site(Notes):
    """A loop or branch with those nested in it. The root of a program has only `children`."""

    kind: Kind = "scan"
    description: str = ""
    position: Position = dataclasses.field(default_factory=Position)
    batch_size: int | None = None
    # False for a loop of `jax.lax` that neither `install` nor `optimize` covers.
    is_optimized: bool = True
    # A `vmap` strategy replaces its equation, perhaps by no control flow at all.
    is_expanded: bool = False
    override: Override | None = None
    children: dict[Hashable, Site] = dataclasses.field(default_factory=dict)
    # These two are read from the final equations. A site with neither was eliminated.
    runs_in_xla: bool = False
    kernels: list[KernelRecord] = dataclasses.field(default_factory=list)

    @property
    def is_forced(self) -> bool:
        return self.override is not None and self.override.is_forced

    @property
    def is_forbidden(self) -> bool:
        return self.override is not None and not self.override.is_forced

    def describe_prohibition(self) -> str:
        return f"`forbid_kernels` excludes the {self.description} at {self.position.line}"

    def iterate_descendants(self) -> Iterator[Site]:
        for child in self.children.values():
            yield child
            yield from child.iterate_descendants()


@dataclasses.dataclass(frozen=True, eq=False)
class KernelRecord:
    """The marker of a kernel's equations. `sites` are all that it holds, at any depth."""

    sites: tuple[Site, ...]
    name: str
    schedule: str
    is_batched: bool
    seconds: float
    xla_seconds: float


def get_site(eqn: Eqn | None = None) -> Site | None:
    """Return the site that `eqn` implements. By default, that of the equation being evaluated."""
    return next(reversed(markers.get_markers(Site, eqn)), None)


# The recipient of reports that name no site, such as those of a `vmap` strategy.
current_notes = contextvars.ContextVar[Notes | None]("current_notes", default=None)


# The root site of the program that is being lowered.
current_root = contextvars.ContextVar[Site | None]("current_root", default=None)


@contextlib.contextmanager
def set_variable(variable: contextvars.ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextlib.contextmanager
def annotate_staged_equations() -> Iterator[Notes]:
    """Collect the reports of a transformation rule, for the sites in the equations that it stages."""
    notes = Notes()
    if observer.value is None:
        yield notes
        return
    with set_variable(current_notes, notes), markers.mark_staged_equations(notes):
        yield notes
