"""Source lines as `file:line`, and whether they are the user's or a library's."""

import re
from collections.abc import Iterable, Iterator

from stagedflow._compat import markers, tracebacks
from stagedflow._compat.jaxprs import Eqn, Jaxpr
from stagedflow._compat.tracebacks import Traceback

_INSTALLATION_PREFIX = re.compile(r"^.*[/\\](site|dist)-packages[/\\]")


def is_library_line(line: str) -> bool:
    return _INSTALLATION_PREFIX.match(line) is not None


def shorten_library_line(line: str) -> str:
    return _INSTALLATION_PREFIX.sub("", line)


def find_user_line(lines: Iterable[str]) -> str:
    """Return the first of `lines` that is not in an installed package, or ""."""
    return next((line for line in lines if not is_library_line(line)), "")


def find_current_user_line() -> str:
    return find_user_line(tracebacks.iterate_lines(Traceback.get_traceback(), stops_at_trace=False))


def iterate_equation_lines(eqn: Eqn) -> Iterator[str]:
    """Yield the calls that staged `eqn` in its jaxpr, from the innermost out, without JAX's and our own."""
    callers = reversed(markers.get_markers(markers.Caller, eqn))
    for traceback in (eqn.source_info.traceback, *(caller.traceback for caller in callers)):
        yield from tracebacks.iterate_lines(traceback)


def describe_equation_line(eqn: Eqn) -> str:
    """Return " at file:line" with the user's line if `eqn` has one, or else a library's. It is "" if it has neither."""
    lines = list(iterate_equation_lines(eqn))
    return f" at {find_user_line(lines) or shorten_library_line(lines[0])}" if lines else ""


def get_definition_line(body: Jaxpr) -> str:
    return body.debug_info.func_src_info.partition(" at ")[2]
