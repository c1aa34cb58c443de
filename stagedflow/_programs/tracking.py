"""Gives sites to each program that JAX lowers while it is observed or has kernel overrides."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence

from stagedflow._compat import markers, modules
from stagedflow._compat.jaxprs import Jaxpr
from stagedflow._compat.lowering import is_in_custom_lowering
from stagedflow._ir import sites
from stagedflow._ir.sites import Site
from stagedflow._passes.site_labels import label_program
from stagedflow._passes.site_outcomes import record_outcomes
from stagedflow._programs import report
from stagedflow._rules import installed


def _warn_of_failed_forcing(root: Site) -> None:
    for site in root.iterate_descendants():
        if site.is_forced and site.kind != "cond" and site.runs_in_xla and not site.kernels:
            warnings.warn(
                f"force_kernels: the {site.description} at {site.position.line} cannot be a kernel, because "
                f"{report.find_refusal(site)}.",
                stacklevel=1,
            )


def _lower_program(name: str, jaxpr: Jaxpr, platforms: Sequence[str], lower: Callable[[Jaxpr], object]) -> object:
    if not sites.is_tracking() or is_in_custom_lowering():
        return lower(jaxpr)
    labeled, root = label_program(jaxpr, installed.is_enabled())
    record_outcomes(labeled, platforms)
    with sites.set_variable(sites.current_root, root):
        result = lower(labeled)
    _warn_of_failed_forcing(root)
    if sites.observer.value is not None:
        sites.observer.value(name, root)
    return result


@contextlib.contextmanager
def track_sites() -> Iterator[None]:
    modules.intercept_lowering(_lower_program)
    with markers.is_enabled(True):
        yield


def observe_globally(observer: Callable[[str, Site], None]) -> None:
    """Call `observer` with the name and the root site of every program that any thread lowers from now on."""
    modules.intercept_lowering(_lower_program)
    markers.is_enabled.set_global(True)
    sites.observer.set_global(observer)


@contextlib.contextmanager
def collect_programs() -> Iterator[list[Site]]:
    """Yield a list of the root sites of the programs that are lowered in this context, which misses every cache."""
    roots: list[Site] = []
    with track_sites(), sites.observer(lambda _, root: roots.append(root)):
        yield roots
