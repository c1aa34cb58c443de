"""Batch-axis inference: the classes of axes along which no operation of a program mixes elements."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from stagedflow._compat.avals import get_array_type
from stagedflow._compat.jaxprs import Atom, Eqn, Jaxpr, Var
from stagedflow._ir import traits, walk
from stagedflow._ir.views import Cond, Scan, While, view
from stagedflow._passes.batch_axes.rules import group_axes

Axis = tuple[Var, int]
# The sum over tiles commutes with these, for the operands from this index on.
_FIRST_LINEAR_OPERAND = {
    **dict.fromkeys(["add", "add_any", "sub", "neg", "copy", "concatenate", "stack", "reduce_sum"], 0),
    **dict.fromkeys(["transpose", "reshape", "squeeze", "broadcast_in_dim", "slice", "rev"], 0),
    "select_n": 1,
}


@dataclasses.dataclass(frozen=True, eq=False)
class BatchAxis:
    """A program can run on any slice of this axis alone.

    `axes` has its index in each variable that has it, at any depth. Each of `partial_sums` then holds that slice's
    contribution to the variable's value.
    """

    size: int
    axes: dict[Var, int]
    partial_sums: frozenset[Var]


def _iterate_edges(eqn: Eqn) -> Iterator[tuple[Atom, Var, int]]:
    """Yield each dataflow edge of a loop or cond: its source, its target, and the rank that the target adds."""
    create_edges = lambda sources, targets, shift=0: ((a, b, shift) for a, b in zip(sources, targets, strict=True))
    if isinstance(operation := view(eqn), Cond):
        for branch in operation.branches:
            yield from create_edges(operation.args, branch.invars)
            yield from create_edges(branch.outvars, eqn.outvars)
    elif operation is not None:
        (consts, carry, xs), (next_carry, ys) = operation.inputs, operation.outputs
        yield from create_edges([*operation.consts, *operation.carry, *next_carry], [*consts, *carry, *carry])
        yield from create_edges(carry, eqn.outvars[: len(carry)])
        if isinstance(operation, Scan):
            yield from create_edges(operation.xs, xs, -1)
            yield from create_edges(ys, eqn.outvars[len(carry) :], 1)
        else:
            yield from create_edges([*operation.cond_consts, *carry], operation.cond.invars)


def _walk_control_flow(jaxpr: Jaxpr) -> Iterator[Eqn]:
    for eqn in jaxpr.eqns:
        yield eqn
        for body in operation.bodies if (operation := view(eqn)) else ():
            yield from _walk_control_flow(body)


class _AxisClasses:
    """A union-find structure over the axes of variables."""

    def __init__(self) -> None:
        self._parents: dict[Axis, Axis] = {}
        self.mixed_axes: list[Axis] = []
        self.summed_axes: list[tuple[Axis, Eqn]] = []

    def find_root(self, axis: Axis) -> Axis:
        while (parent := self._parents.setdefault(axis, axis)) != axis:
            self._parents[axis] = self._parents[parent]
            axis = parent
        return axis

    def merge_classes(self, members: Sequence[tuple[Atom, int]]) -> None:
        """An array literal cannot be split, so its axes count as mixed."""
        axes = [(atom, axis) for atom, axis in members if type(atom) is Var]
        for axis in axes:
            self._parents[self.find_root(axis)] = self.find_root(axes[0])
        if len(axes) < len(members):
            self.mixed_axes += axes

    def add_equation(self, eqn: Eqn) -> None:
        atoms, grouped = [*eqn.invars, *eqn.outvars], set[tuple[int, int]]()
        for group in group_axes(eqn):
            members = [(i, axis) for i, axis in enumerate((*group.operands, *group.results)) if axis is not None]
            grouped.update(members)
            self.merge_classes([(atoms[i], axis) for i, axis in members])
            if set(group.results) == {None}:
                self.summed_axes += [((var, axis), eqn) for i, axis in members if type(var := atoms[i]) is Var]
        variables = ((i, atom) for i, atom in enumerate(atoms) if type(atom) is Var)
        self.mixed_axes += [
            (var, axis) for i, var in variables for axis in range(get_array_type(var).ndim) if (i, axis) not in grouped
        ]

    def add_control_flow(self, eqn: Eqn) -> None:
        stacked: list[Atom] = []
        for source, target, shift in _iterate_edges(eqn):
            inner, outer = (target, source) if shift < 0 else (source, target)
            for axis in range(get_array_type(inner).ndim):
                self.merge_classes([(inner, axis), (outer, axis + abs(shift))])
            stacked += [outer] * bool(shift)
        # The steps of a map are independent.
        if isinstance(scan := view(eqn), Scan) and not scan.carry:
            self.merge_classes([(atom, 0) for atom in stacked])
        else:
            self.mixed_axes += [(atom, 0) for atom in stacked if type(atom) is Var]
        # Under lax's `vmap` rule, the axes of a predicate are the leading axes of every carry.
        if isinstance(loop := view(eqn), While):
            predicate = loop.cond.outvars[0]
            for axis in range(get_array_type(predicate).ndim):
                self.merge_classes([(atom, axis) for atom in (predicate, *loop.inputs[1])])

    def get_classes(self) -> dict[Axis, list[Axis]]:
        """The classes that have no mixed axis, by their roots."""
        classes = collections.defaultdict(list)
        for axis in list(self._parents):
            classes[self.find_root(axis)].append(axis)
        for axis in self.mixed_axes:
            classes.pop(self.find_root(axis), None)
        return classes


def get_linear_operands(eqn: Eqn) -> range:
    """The indices of the operands that may be partial sums. Either all of them are, or none."""
    name = traits.get_name(eqn)
    if name in ("mul", "div") and np.issubdtype(get_array_type(eqn.outvars[0]).dtype, np.inexact):
        # Any other factor could be infinite or zero, and so turn one partial sum into a NaN.
        is_finite_nonzero = lambda atom: type(atom) is not Var and bool(np.all(np.isfinite(atom.val) & (atom.val != 0)))
        if is_finite_nonzero(eqn.invars[1]):
            return range(1)
        if name == "mul" and is_finite_nonzero(eqn.invars[0]):
            return range(1, 2)
    if name == "convert_element_type" and get_array_type(eqn.invars[0]).dtype == get_array_type(eqn.outvars[0]).dtype:
        return range(1)
    return range(_FIRST_LINEAR_OPERAND.get(name, len(eqn.invars)), len(eqn.invars))


def _find_partial_sums(eqns: Sequence[Eqn], sums: Sequence[Eqn]) -> frozenset[Var] | None:
    """Return the variables that depend on `sums`, or None if an operation needs the complete sum."""
    successors: dict[Var, list[Var | None]] = collections.defaultdict(list)  # None is a use that needs the complete sum
    for eqn in eqns if sums else ():
        edges: list[tuple[Atom, Var | None]]
        if isinstance(operation := view(eqn), Cond):
            edges = [(source, None) for source, _, _ in _iterate_edges(eqn)]
            edges.append((eqn.invars[0], None))
        elif operation is not None:
            edges = [(source, target) for source, target, _ in _iterate_edges(eqn)]
        else:
            linear = get_linear_operands(eqn) if eqn not in sums else ()
            edges = [(atom, eqn.outvars[0] if i in linear else None) for i, atom in enumerate(eqn.invars)]
        for source, target in edges:
            if type(source) is Var:
                successors[source].append(target)
    worklist = [eqn.outvars[0] for eqn in sums]
    partial_sums = set(worklist)
    while worklist:
        var = worklist.pop()
        if traits.is_low_precision(var.aval) or get_array_type(var).dtype == bool or None in successors[var]:
            return None
        unvisited = {target for target in successors[var] if target is not None} - partial_sums
        partial_sums |= unvisited
        worklist += unvisited
    return frozenset(partial_sums)


def _has_repeated_axis(members: Sequence[Axis]) -> bool:
    """Whether one array has two axes of the class, as an outer product does."""
    return len({var for var, _ in members}) < len(members)


def infer_batch_axes(jaxpr: Jaxpr) -> list[BatchAxis]:
    """The batch axes of a flattened `jaxpr` that reach its results."""
    eqns, classes = list(_walk_control_flow(jaxpr)), _AxisClasses()
    if any(body.consts for eqn in walk.walk(jaxpr) for body in traits.get_subjaxprs(eqn)) or jaxpr.consts:
        return []
    for eqn in eqns:
        (classes.add_control_flow if view(eqn) else classes.add_equation)(eqn)
    batch_axes, results = [], {y for y in jaxpr.outvars if type(y) is Var}
    for root, members in classes.get_classes().items():
        axes, size = dict(members), get_array_type(root[0]).shape[root[1]]
        if size < 2 or _has_repeated_axis(members):
            continue
        sums = list({eqn: None for axis, eqn in classes.summed_axes if classes.find_root(axis) == root})
        partial_sums = _find_partial_sums(eqns, sums)
        if partial_sums is not None and partial_sums.isdisjoint(axes) and results & (axes.keys() | partial_sums):
            batch_axes.append(BatchAxis(size, axes, partial_sums))
    return batch_axes
