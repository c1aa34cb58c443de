"""The data of the `explain` report, from the sites of a lowered program."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import Literal

from stagedflow._ir.sites import GradientPass, KernelRecord, Kind, PassResult, Site
from stagedflow._passes import log
from stagedflow._passes.context import HAS_PROGRESS_BAR, KERNELS

UNOPTIMIZED_REASON = "it is written with jax.lax, and neither `stagedflow.install` nor `optimize` applies to it"
_DEFAULT_REASON = "it is inside an operation that stagedflow does not rewrite"


@dataclasses.dataclass(frozen=True)
class KernelReport:
    """One kernel. Loops that share a kernel have the same object.

    Args:
        name: Its name in JAX's profiler.
        schedule: How it uses SIMD lanes or threads. It is "" for sequential code.
        estimated_seconds: The cost model's time for one call.
        estimated_xla_seconds: The cost model's time for the same work in XLA.
    """

    name: str
    schedule: str
    estimated_seconds: float
    estimated_xla_seconds: float

    @property
    def estimated_speedup(self) -> float:
        return self.estimated_xla_seconds / self.estimated_seconds if self.estimated_seconds else math.inf


@dataclasses.dataclass(frozen=True)
class LoopReport:
    """How one loop or branch is compiled.

    Args:
        kind: "scan", "while" or "cond".
        description: The kind with its size, such as "scan of 100 steps".
        location: The `file:line` of the user's call.
        library_location: The `file:line` in the library that has the loop, or "" if the loop is the user's.
        scope: The enclosing `jax.named_scope`s, joined by "/".
        gradient_pass: "forward" or "backward" in a gradient, and otherwise None.
        batch_size: The number of batch elements of the `vmap`s around it, if it keeps them apart.
        runs_as: "kernel", "inside_kernel" if it is in the kernel of an enclosing loop, or "xla".
        reason: Why a loop is not a kernel, or why its kernel runs the batch in lockstep. Otherwise None.
        kernels: Its kernels. If it runs as "xla", those that run parts of it.
        passes: What each pass other than "kernels" did.
        saved_bytes: What a forward pass saves for the backward pass, for one batch element. None if that is unknown.
        children: The loops and branches nested in it.
    """

    kind: Kind
    description: str
    location: str
    library_location: str
    scope: str
    gradient_pass: GradientPass | None
    batch_size: int | None
    runs_as: Literal["kernel", "inside_kernel", "xla"]
    reason: str | None
    kernels: tuple[KernelReport, ...]
    passes: tuple[PassResult, ...]
    saved_bytes: int | None
    children: tuple[LoopReport, ...]

    def walk(self) -> Iterator[LoopReport]:
        """Yield this loop and those nested in it, in preorder."""
        yield self
        for child in self.children:
            yield from child.walk()


def _find_missed_reason(site: Site) -> str | None:
    """The first attempt is for the largest kernel, and later ones are for what remains of it."""
    reasons = [x.detail for x in site.results if x.name == KERNELS and not x.is_applied]
    # A progress bar does not keep the steps between its updates from being a kernel.
    if reasons[:1] == [HAS_PROGRESS_BAR] and not site.kernels:
        return reasons[-1]
    return next(iter(reasons), None)


def find_refusal(site: Site) -> str:
    """Return why XLA runs the loop `site`."""
    return (_find_missed_reason(site) or _DEFAULT_REASON) if site.is_optimized else UNOPTIMIZED_REASON


def _collect_pass_results(site: Site) -> tuple[PassResult, ...]:
    """A pass may visit a loop several times, and an application takes precedence."""
    by_name = {x.name: x for x in sorted(site.results, key=lambda x: x.is_applied)}
    results = (by_name[name] for name in log.PASS_NAMES if name in by_name and name != KERNELS)
    return tuple(sorted(results, key=lambda x: not x.is_applied))


def _create_reports(
    site: Site, enclosing_kernels: frozenset[KernelRecord], kernel_reports: dict[KernelRecord, KernelReport]
) -> Iterator[LoopReport]:
    """Yield the report of `site`, or those of its children if it was eliminated."""
    inner_kernels = enclosing_kernels.union(site.kernels)
    children = [x for child in site.children.values() for x in _create_reports(child, inner_kernels, kernel_reports)]
    if not (site.runs_in_xla or site.kernels):
        yield from children
        return
    records = [record for record in site.kernels if record not in enclosing_kernels]
    for record in records:
        kernel_reports.setdefault(
            record, KernelReport(record.name, record.schedule, record.seconds, record.xla_seconds)
        )
    if site.runs_in_xla:
        reason = None if site.kind == "cond" else find_refusal(site)
    else:
        is_in_lockstep = site.batch_size and records and not any(record.is_batched for record in records)
        reason = _find_missed_reason(site) if is_in_lockstep else None
    yield LoopReport(
        kind=site.kind,
        description=site.description,
        location=site.position.line,
        library_location=site.position.library_line,
        scope="/".join(site.position.scopes),
        gradient_pass=site.position.gradient_pass,
        batch_size=site.batch_size,
        runs_as="xla" if site.runs_in_xla else "kernel" if records else "inside_kernel",
        reason=reason,
        kernels=tuple(kernel_reports[record] for record in records),
        passes=_collect_pass_results(site),
        saved_bytes=site.saved_bytes,
        children=tuple(children),
    )


def create_loop_reports(root: Site) -> tuple[LoopReport, ...]:
    """Return the outermost loops and branches of the program whose root site is `root`."""
    return tuple(_create_reports(root, frozenset(), {}))
