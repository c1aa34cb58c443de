"""`force_kernels` and `forbid_kernels`."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence

from stagedflow._ir import sites
from stagedflow._ir.sites import Override
from stagedflow._passes.overrides import matched_overrides
from stagedflow._programs.tracking import track_sites
from stagedflow._staging.names import describe_value


@contextlib.contextmanager
def _apply_overrides(caller: str, selectors: Sequence[str], is_forced: bool) -> Iterator[None]:
    expected = 'a source line such as "model.py:12", or a named scope'
    if not selectors:
        raise TypeError(f"{caller}: pass at least one selector, which is {expected}.")
    for selector in selectors:
        if not isinstance(selector, str):
            raise TypeError(f"{caller}: a selector must be {expected}, but one is {describe_value(selector)}.")
        if not selector.strip("./"):
            raise ValueError(f"{caller}: a selector must be {expected}, but one is {selector!r}.")
    added = tuple(Override(selector, is_forced) for selector in selectors)
    with track_sites(), sites.overrides((*sites.overrides.value, *added)):
        yield
    for override in added:
        if override not in matched_overrides:
            warnings.warn(
                f"{caller}: {override.selector!r} has matched no loop. It must be a source line or named scope that "
                "`stagedflow.explain` prints, of a loop that is compiled inside the context.",
                stacklevel=3,
            )


def force_kernels(*selectors: str) -> contextlib.AbstractContextManager[None]:
    """Return a context in which the selected loops become kernels even if XLA is estimated to be faster.

    It applies to what is traced and compiled inside it. A selector that matches no loop gives a warning, and so does a
    selected loop that no kernel can hold.

    Args:
        *selectors: Source lines such as `"model.py:12"`, or named scopes, as `explain` prints them.

    Raises:
        TypeError: If there is no selector, or one is not a string.
        ValueError: If a selector is empty.
    """
    return _apply_overrides("force_kernels", selectors, is_forced=True)


def forbid_kernels(*selectors: str) -> contextlib.AbstractContextManager[None]:
    """Return a context in which XLA runs the selected loops, and so also the loops around them.

    It applies to what is traced and compiled inside it. A selector that matches no loop gives a warning.

    Args:
        *selectors: Source lines such as `"model.py:12"`, or named scopes, as `explain` prints them.

    Raises:
        TypeError: If there is no selector, or one is not a string.
        ValueError: If a selector is empty.
    """
    return _apply_overrides("forbid_kernels", selectors, is_forced=False)
