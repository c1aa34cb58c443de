"""Distinguishing the user's frames from ours and JAX's, in tracebacks and in an equation's source info."""

import os
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType
from typing import TypeVar

import jax
from jax._src.source_info_util import Traceback as Traceback
from jax._src.source_info_util import is_user_filename, user_frame
from jax._src.traceback_util import api_boundary, register_exclusion
from jax.extend import source_info_util

from stagedflow._compat.jaxprs import Eqn, Jaxpr

F = TypeVar("F", bound=Callable[..., object])

_JAX_DIRECTORY = os.path.join(jax.__path__[0], "")
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
register_exclusion(str(_PACKAGE_DIRECTORY))
source_info_util.register_exclusion(str(_PACKAGE_DIRECTORY / "_"))

is_user_file = is_user_filename
_STANDARD_LIBRARY = os.path.join(sysconfig.get_path("stdlib"), "")


def public(f: F) -> F:
    """Mark an entry point, so that tracebacks through it show only the user's frames.

    Args:
        f: The function to decorate.
    """
    return api_boundary(f)


def get_source_line(eqn: Eqn) -> str:
    frame = user_frame(eqn.source_info.traceback)
    return "" if frame is None else f"{frame.file_name}:{frame.start_line}"


def is_own_line(line: str) -> bool:
    return line.startswith(f"{_PACKAGE_DIRECTORY}{os.sep}")


def is_external_line(line: str) -> bool:
    """Whether `line`, which starts with a path, is neither JAX's, ours nor the standard library's."""
    is_standard = line.startswith(_STANDARD_LIBRARY) and "-packages" not in line
    return bool(line) and not (is_standard or is_own_line(line) or line.startswith((_JAX_DIRECTORY, "<frozen")))


def iterate_lines(traceback: Traceback | None, stops_at_trace: bool = True) -> Iterator[str]:
    """Yield each external `file:line`, from the innermost out.

    The frames outside the innermost trace are those of its first caller only, since JAX caches traces.
    """
    for code, offset in zip(*traceback.raw_frames(), strict=True) if traceback else ():
        if is_external_line(code.co_filename):
            yield f"{code.co_filename}:{Traceback.code_addr2line(code, offset)}"
        elif stops_at_trace and code.co_name.startswith("trace_to_jaxpr"):
            return


def iterate_source_files(eqn: Eqn) -> Iterator[str]:
    """Yield the files of the calls that staged `eqn`, from the innermost out, without JAX's own."""
    traceback = eqn.source_info.traceback
    code_objects: list[CodeType] = traceback.raw_frames()[0] if traceback else []
    paths = (code.co_filename for code in code_objects)
    return (path for path in paths if not path.startswith((_JAX_DIRECTORY, "<")))


def is_threefry_body(body: Jaxpr) -> bool:
    """Whether `body` is that of the loop over the rounds of JAX's Threefry."""
    name, _, location = (body.debug_info.func_src_info or "").partition(" at ")
    return name == "rolled_loop_step" and location.startswith(_JAX_DIRECTORY)
