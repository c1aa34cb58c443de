"""`explain`: the optimization report of a function."""

from collections.abc import Callable, Iterator, Sequence

import jax
from jax import Array

from stagedflow._compat.tracebacks import public
from stagedflow._programs import tracking
from stagedflow._programs.arguments import bind_static_arguments
from stagedflow._programs.report import UNOPTIMIZED_REASON, LoopReport, create_loop_reports
from stagedflow._programs.report_text import format_loops
from stagedflow._rules import installed
from stagedflow._staging.arrays import split
from stagedflow._staging.names import require_callable


class Report(str):
    """The text that `explain` returns, with the same facts as data.

    Attributes:
        loops: The outermost loops and branches.
        loops_if_installed: The same after `install()`, if the program has loops and none is optimized. Otherwise ().
    """

    loops: tuple[LoopReport, ...] = ()
    loops_if_installed: tuple[LoopReport, ...] = ()

    def walk(self) -> Iterator[LoopReport]:
        """Yield `loops` and all that are nested in them, in preorder."""
        for loop in self.loops:
            yield from loop.walk()

    def __repr__(self) -> str:
        """The REPL displays the text without quotes or escapes."""
        return str(self)


def _lower_and_report(f: Callable[..., object], arrays: Sequence[Array]) -> tuple[LoopReport, ...]:
    with tracking.collect_programs() as roots:
        jax.jit(lambda *xs: split(f(*xs))[0]).lower(*arrays)
    # Any earlier program is one that `f` evaluated while it was traced.
    return create_loop_reports(roots[-1])


@public
def explain(f: Callable[..., object], *args: object, **kwargs: object) -> Report:
    """Report how `jax.jit` compiles each loop and branch of `f(*args, **kwargs)`. It lowers `f` and does not run it.

    Args:
        f: The function to analyze.
        *args: Its positional arguments. Arrays are traced, and a `jax.ShapeDtypeStruct` may replace one. Python
            numbers and other leaves are static.
        **kwargs: Its keyword arguments, which are treated alike.

    Returns:
        A string with a tree of the loops and branches: each one's source line, whether it is a kernel, the estimated
        speedup or the reason why not, and the passes that were applied. Its attribute `loops` has the same as data.
    """
    require_callable("explain", f=f)
    function, arrays = bind_static_arguments(f, args, kwargs)
    loops, loops_if_installed = _lower_and_report(function, arrays), tuple[LoopReport, ...]()
    text = format_loops(loops)
    # A program with no optimized loop is lowered quickly, so a second lowering adds little.
    if {x.reason for loop in loops for x in loop.walk() if x.kind != "cond"} == {UNOPTIMIZED_REASON}:
        with installed.enable_temporarily():
            loops_if_installed = _lower_and_report(function, arrays)
        text += f"\n\nAfter `stagedflow.install()`:\n{format_loops(loops_if_installed)}"
    report = Report(text)
    report.loops, report.loops_if_installed = loops, loops_if_installed
    return report
