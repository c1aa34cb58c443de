"""The text of the `explain` report."""

import collections
import textwrap
from collections.abc import Iterator, Sequence

from stagedflow._passes import log
from stagedflow._programs.report import KernelReport, LoopReport

# With more loops and branches than this, the text omits the passes that were not applicable.
MAX_VERBOSE_LOOPS = 4


def format_seconds(seconds: float) -> str:
    scale, unit = next((pair for pair in ((1, "s"), (1e-3, "ms")) if seconds >= pair[0]), (1e-6, "us"))
    return f"{format_ratio(seconds / scale)} {unit}"


def format_ratio(ratio: float) -> str:
    return f"{ratio:,.0f}" if ratio >= 10 else f"{ratio:.2g}"


def _format_subject(loop: LoopReport, parent: LoopReport | None) -> str:
    """What a loop inherits from its parent is not repeated."""
    is_new = lambda field: getattr(loop, field) and getattr(loop, field) != getattr(parent, field, None)
    words = [f"{loop.gradient_pass} pass:"] if is_new("gradient_pass") else []
    words.append(loop.description)
    if is_new("batch_size"):
        words.append(f"over {loop.batch_size} batch elements")
    if loop.location or loop.library_location:
        words.append(f"at {loop.location or loop.library_location}")
    if loop.location and loop.library_location:
        words.append(f"({loop.library_location})")
    if is_new("scope"):
        words.append(f'in scope "{loop.scope}"')
    return " ".join(words)


def _format_outcome(loop: LoopReport) -> str:
    if loop.runs_as == "inside_kernel":
        return "inside the enclosing kernel"
    if loop.runs_as == "xla":
        return "compiled by XLA" + (f", not as a kernel, because {loop.reason}" if loop.reason else "")
    if len(loop.kernels) > 1:
        return f"{len(loop.kernels)} kernels"
    if loop.reason:
        return f"one kernel that runs the whole batch in lockstep instead of in tiles, because {loop.reason}"
    return ", ".join(filter(None, ["one kernel", loop.kernels[0].schedule]))


def _format_estimate(kernel: KernelReport) -> str:
    times = f"{format_seconds(kernel.estimated_seconds)} instead of {format_seconds(kernel.estimated_xla_seconds)}"
    return f"estimated speedup {format_ratio(kernel.estimated_speedup)}x ({times})"


class _Formatter:
    def __init__(self, is_verbose: bool) -> None:
        self._is_verbose = is_verbose
        self._described_kernel_ids: set[int] = set()

    def _iterate_details(self, loop: LoopReport, parent: LoopReport | None) -> Iterator[str]:
        for kernel in loop.kernels:
            if id(kernel) in self._described_kernel_ids:
                yield f"shares {kernel.name} with a loop above"
                continue
            self._described_kernel_ids.add(id(kernel))
            is_part = loop.runs_as == "xla"
            yield f"{'a part of it is ' * is_part}{kernel.name}: {_format_estimate(kernel)}"
        # What an inner loop saves is part of what the outer one does.
        if loop.saved_bytes is not None and (parent is None or parent.saved_bytes is None):
            yield f"saves {loop.saved_bytes:,} bytes for the gradient{' of each batch element' * bool(loop.batch_size)}"
        for result in loop.passes:
            if result.is_applied or self._is_verbose or result.detail == log.DISABLED_REASON:
                status = "fired   " if result.is_applied else "declined"
                yield f"{status} {result.name}{': ' if result.detail else ''}{result.detail}"

    def format_siblings(self, loops: Sequence[LoopReport], parent: LoopReport | None) -> list[str]:
        """A Python loop may stage the same loop many times, so equal paragraphs are merged."""
        counts = collections.Counter(self._format_loop(loop, parent) for loop in loops)
        return [f"{count} x {text}" if count > 1 else text for text, count in counts.items()]

    def _format_loop(self, loop: LoopReport, parent: LoopReport | None) -> str:
        lines = [*self._iterate_details(loop, parent), *self.format_siblings(loop.children, loop)]
        heading = f"{_format_subject(loop, parent)}: {_format_outcome(loop)}."
        return "\n".join([heading, *(textwrap.indent(line, "  ") for line in lines)])


def format_loops(loops: Sequence[LoopReport]) -> str:
    is_verbose = sum(1 for loop in loops for _ in loop.walk()) <= MAX_VERBOSE_LOOPS
    return "\n".join(_Formatter(is_verbose).format_siblings(loops, None)) or "There is no loop or branch."
