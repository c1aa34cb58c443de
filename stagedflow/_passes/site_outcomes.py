"""Reads from the final equations of a program which sites run in XLA and which in kernels."""

from collections.abc import Iterator, Sequence

from stagedflow._compat import markers
from stagedflow._compat.jaxprs import Eqn, Jaxpr
from stagedflow._ir import inlining, sites, traits, walk
from stagedflow._ir.definition import Call
from stagedflow._ir.region import region_p
from stagedflow._ir.sites import KernelRecord, Site
from stagedflow._ir.views import Cond, view


def _iterate_implemented_sites(eqn: Eqn, enclosing: Site | None = None) -> Iterator[Site]:
    """An operation that was hoisted out of a loop has the loop's marker too, but is not the loop."""
    yield from (site for site in markers.get_markers(Site, eqn) if site.is_expanded and site.kind == "cond")
    if (operation := view(eqn)) is None:
        return
    if not isinstance(operation, Cond):
        yield from filter(None, [sites.get_site(eqn) or enclosing])
    elif (site := sites.get_site(eqn)) is not None and site.kind == "cond":
        yield site


def collect_sites(jaxpr: Jaxpr) -> list[Site]:
    """Return the sites that `jaxpr` implements at any depth."""
    return [site for eqn in walk.walk(jaxpr) for site in _iterate_implemented_sites(eqn)]


def _get_lowered_bodies(eqn: Eqn, platforms: Sequence[str]) -> Sequence[Jaxpr]:
    if eqn.primitive is region_p or isinstance(eqn.params.get("call"), Call):
        return ()  # its own lowering rule records its sites
    if isinstance(cond := view(eqn), Cond) and cond.platforms:
        branches = list(zip(cond.platforms, cond.branches, strict=True))
        select_branch = lambda platform: next((x for names, x in branches if names is None or platform in names), None)
        return list(filter(None, map(select_branch, platforms)))
    if traits.get_name(eqn) == "custom_linear_solve" and (solve := inlining.get_inlinable_body(eqn)) is not None:
        return [solve]
    return traits.get_subjaxprs(eqn)


def record_outcomes(jaxpr: Jaxpr, platforms: Sequence[str], enclosing: Site | None = None) -> None:
    """`jaxpr` is lowered as it is. A loop in it with no site is a helper of the `enclosing` one."""
    for eqn in jaxpr.eqns:
        if records := markers.get_markers(KernelRecord, eqn):
            for site in records[-1].sites:
                site.kernels += [] if records[-1] in site.kernels else records[-1:]
            continue
        for site in _iterate_implemented_sites(eqn, enclosing):
            site.runs_in_xla = True
        for body in _get_lowered_bodies(eqn, platforms):
            record_outcomes(body, platforms, sites.get_site(eqn) or enclosing)
