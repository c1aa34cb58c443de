"""Attaches a site to each loop and branch of a program that is about to be lowered.

A jaxpr that is called from several lines is copied for each, so that JAX lowers the copies separately.
"""

import contextvars
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar, cast

from jax import Array

from stagedflow._compat import jaxprs, markers, tracebacks
from stagedflow._compat.avals import typeof
from stagedflow._compat.jaxprs import Eqn, Jaxpr
from stagedflow._compat.lowering import Target
from stagedflow._compat.tables import Rule
from stagedflow._ir import sites, source_lines, traits, walk
from stagedflow._ir.batched_program import BatchedProgram
from stagedflow._ir.checks import check_arrays
from stagedflow._ir.definition import Call
from stagedflow._ir.gradient_pair import GradientPair
from stagedflow._ir.region import region_p
from stagedflow._ir.sites import Kind, Notes, Position, Site
from stagedflow._ir.views import Cond, Scan, View, view
from stagedflow._passes import gradient_pairs, overrides

T = TypeVar("T")

# Labels the program of one batch element, inside the lowering rule of its batched call.
_element_labeler = contextvars.ContextVar[Callable[[Jaxpr], Jaxpr]]("element_labeler")


class _Enclosure(NamedTuple):
    """What the equations around a jaxpr say about those in it."""

    parent: Site
    position: Position
    is_in_region: bool = False
    is_vmapped: bool = False
    batch_size: int | None = None
    # The `id` of the outermost batched call. Its equations and its element's program must get the same sites.
    batched_call_id: int | None = None
    # The name of the function that the `vmap` strategy of `parent` expands.
    expanded_function: str | None = None
    pairs: tuple[GradientPair, ...] = ()
    notes: tuple[Notes, ...] = ()


def _get_kind(operation: View) -> tuple[Kind, str]:
    if isinstance(operation, Scan):
        return "scan", f"{'reversed ' * operation.reverse}scan of {operation.length} steps"
    if isinstance(operation, Cond):
        return "cond", f"cond with {len(operation.branches)} branches"
    return "while", "while loop"


def _get_function_name(operation: View) -> str | None:
    """Return the name and line of the first body that is not one of our rules' or passes'."""
    lines = map(source_lines.get_definition_line, operation.bodies)
    bodies = (body for body, line in zip(operation.bodies, lines, strict=True) if not tracebacks.is_own_line(line))
    names = (body.debug_info.func_src_info for body in bodies)
    return next((name for name in names if name != jaxprs.INTERNAL_DEBUG_INFO.func_src_info), None)


def _enter_equation(eqn: Eqn, outer: _Enclosure) -> _Enclosure:
    lines, position = list(source_lines.iterate_equation_lines(eqn)), outer.position
    if lines:
        library_line = source_lines.shorten_library_line(lines[0]) if source_lines.is_library_line(lines[0]) else ""
        position = position._replace(
            line=source_lines.find_user_line(lines) or position.line, library_line=library_line
        )
    pair, notes = gradient_pairs.get_pair(eqn), markers.get_markers(Notes, eqn)
    transformations = markers.get_transformations(eqn)
    if "transpose" in transformations:
        position = position._replace(gradient_pass="backward")
    elif pair is not None or any(x.saved_bytes is not None for x in notes):
        position = position._replace(gradient_pass=position.gradient_pass or "forward")
    return outer._replace(
        position=position._replace(scopes=position.scopes + markers.get_scopes(eqn)),
        is_vmapped=outer.is_vmapped or "vmap" in transformations,
        pairs=outer.pairs if pair is None else (*outer.pairs, pair),
        # A loop that was hoisted out of the annotated one is at another line.
        notes=(*(outer.notes if position.line == outer.position.line else ()), *notes),
    )


def _is_helper(operation: View, enclosure: _Enclosure) -> bool:
    """Whether a rule has generated `operation` as a part of the enclosing site."""
    position, parent = enclosure.position, enclosure.parent.position
    if (position.line, position.library_line) != (parent.line, parent.library_line):
        return False
    name = _get_function_name(operation)
    return name is None or (name == enclosure.expanded_function and position.scopes == parent.scopes)


def _transfer_notes(site: Site, enclosure: _Enclosure) -> None:
    # Bytes are counted before `vmap`, which changes a while loop's checkpoints and may merge the batch into a scan.
    is_count_valid = not enclosure.is_vmapped or (site.kind == "scan" and site.batch_size is not None)
    for notes in enclosure.notes:
        site.results += notes.results
        if notes.saved_bytes is not None and is_count_valid and site.position.gradient_pass != "backward":
            site.saved_bytes = notes.saved_bytes


class _Labeler:
    def __init__(self, is_installed: bool) -> None:
        self._is_installed = is_installed
        # Equal equations at one line remain equal, so JAX still lowers them once.
        self._copies: dict[Hashable, object] = {}

    def _memoize(self, key: Hashable, create: Callable[[], T]) -> T:
        if key not in self._copies:
            self._copies[key] = create()
        return cast(T, self._copies[key])

    def label_jaxpr(self, enclosure: _Enclosure, jaxpr: Jaxpr) -> Jaxpr:
        label = partial(walk.map_equations, jaxpr, partial(self._label_equation, enclosure))
        return self._memoize((jaxpr, enclosure), label)

    def _get_site(self, operation: View, enclosure: _Enclosure) -> Site:
        site = enclosure.parent
        if not _is_helper(operation, enclosure):
            (kind, description), function_name = _get_kind(operation), _get_function_name(operation)
            identity = enclosure.batched_call_id or (function_name and id(operation.bodies[0]))
            key = description, enclosure.position, function_name, identity
            if key not in site.children:
                site.children[key] = child = Site(
                    kind=kind,
                    description=description,
                    position=enclosure.position,
                    batch_size=enclosure.batch_size,
                    is_optimized=enclosure.is_in_region,
                )
                child.override = overrides.find_override(child)
            site = site.children[key]
        overrides.apply_to_pairs(site, enclosure.pairs)
        _transfer_notes(site, enclosure)
        return site

    def _label_equation(self, outer: _Enclosure, eqn: Eqn) -> Eqn:
        if not traits.get_subjaxprs(eqn) or eqn.primitive.name == "pallas_call" or sites.get_site(eqn) is not None:
            return eqn
        operation = view(eqn)
        if self._is_installed and not outer.is_in_region and operation and not isinstance(operation, Cond):
            return self._label_equation(outer, self._wrap_in_region(eqn))
        enclosure = _enter_equation(eqn, outer)
        if isinstance(call := eqn.params.get("call"), Call):
            return self._label_call(eqn, call, enclosure._replace(is_in_region=True))
        if eqn.primitive is region_p:
            enclosure = enclosure._replace(is_in_region=True)
        elif operation is not None and not (isinstance(operation, Cond) and operation.platforms):
            site = self._get_site(operation, enclosure)
            expanded_function = enclosure.expanded_function if site is enclosure.parent else None
            enclosure = enclosure._replace(parent=site, notes=(), expanded_function=expanded_function)
            eqn = markers.mark_equation(eqn, site)
        return walk.map_subjaxprs(eqn, partial(self.label_jaxpr, enclosure))

    def _wrap_in_region(self, eqn: Eqn) -> Eqn:
        """The lowering rule of `install` does the same, but it cannot see the equation's marker."""
        avals = tuple(atom.aval for atom in eqn.invars)

        def trace_body() -> Jaxpr:
            body = jaxprs.trace_primitive(eqn.primitive, avals, **eqn.params)
            return walk.map_equations(body, jaxprs.strip_source_info)

        body = self._memoize((eqn.primitive, avals, *eqn.params.items()), trace_body)
        return jaxprs.rebuild_eqn(eqn, region_p, eqn.invars, eqn.outvars, {"call_jaxpr": body})

    def _label_call(self, eqn: Eqn, call: Call, enclosure: _Enclosure) -> Eqn:
        body, site = eqn.params["call_jaxpr"], None
        if isinstance(program := call.params.get("program"), BatchedProgram):
            is_divergent = call.params["flow"] is not None
            if is_divergent or call.jaxpr is body:
                enclosure = enclosure._replace(
                    batch_size=program.batch_size, batched_call_id=enclosure.batched_call_id or id(call)
                )
            if is_divergent:
                operation = next(filter(None, map(view, program.jaxpr.eqns)))
                site = self._get_site(operation, enclosure)
                site.is_expanded |= site is not enclosure.parent
                enclosure = enclosure._replace(parent=site, notes=(), expanded_function=_get_function_name(operation))
                eqn = markers.mark_equation(eqn, site)

        def create_params() -> dict[str, object]:
            labeled = self.label_jaxpr(enclosure, body)
            if call.jaxpr is not body:
                return {"call_jaxpr": labeled, "call": call}
            lowering = call.lowering and partial(self._run_lowering, call, enclosure, site)
            params = dict(call.params)
            if isinstance(program, BatchedProgram) and site is None:  # pruning rebuilds the call from its program
                params["program"] = dataclasses.replace(program, jaxpr=self.label_jaxpr(enclosure, program.jaxpr))
            labeled_call = dataclasses.replace(call, params=params, jaxpr=labeled, lowering=lowering)
            return {"call_jaxpr": labeled, "call": labeled_call}

        return eqn.replace(params=self._memoize((call, body, enclosure), create_params))

    def _run_lowering(
        self, call: Call, enclosure: _Enclosure, site: Site | None, target: Target, *args: Array
    ) -> Sequence[Array] | None:
        """Run the lowering rule of a defined primitive, and label what it stages."""
        is_declined = False

        def run_rule(*operands: Array) -> Sequence[Array]:
            nonlocal is_declined
            results = cast(Rule, call.lowering)(target, *operands)
            is_declined = results is None
            return [] if is_declined else check_arrays(f"{call.definition.name}: the lowering", results)

        label_element: Callable[[Jaxpr], Jaxpr] = partial(self.label_jaxpr, enclosure)
        with sites.set_variable(_element_labeler, label_element), sites.set_variable(sites.current_notes, site):
            staged = jaxprs.trace_closed(run_rule, list(map(typeof, args)))
        if is_declined:
            return None
        is_kernel = lambda eqn: markers.get_markers(sites.KernelRecord, eqn)
        label = lambda eqn: eqn if is_kernel(eqn) else self._label_equation(enclosure, eqn)
        self._copies[staged] = None  # the keys of sites have the `id`s of its bodies, which must stay unique
        return jaxprs.run(walk.map_equations(staged, label), *args)


def label_program(jaxpr: Jaxpr, is_installed: bool) -> tuple[Jaxpr, Site]:
    """Return `jaxpr` with a site on each loop and branch, and the root of their tree."""
    root = Site()
    # Outside `jit`, each operation is a program of its own, and only the current state says where it is.
    position = Position(line=source_lines.find_current_user_line(), scopes=markers.get_scopes())
    if "transpose" in markers.get_transformations():
        position = position._replace(gradient_pass="backward")
    return _Labeler(is_installed).label_jaxpr(_Enclosure(root, position), jaxpr), root


def label_element_program(program: BatchedProgram) -> BatchedProgram:
    """Give the program of the batched call that is being lowered the sites of its batched equations."""
    label = _element_labeler.get(None)
    return program if label is None else dataclasses.replace(program, jaxpr=label(program.jaxpr))
