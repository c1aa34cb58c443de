"""A jaxpr as XLA receives it: calls are inlined, and each value has the batch size that lax's vmap rules give it."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence

from stagedflow._compat.avals import get_array_type
from stagedflow._compat.jaxprs import Atom, Aval, Eqn, Jaxpr, Var
from stagedflow._compat.properties import cached_property
from stagedflow._compat.runtime import context_free_weak_cache
from stagedflow._ir import array_sizes, inlining, traits
from stagedflow._ir.trait_table import Kind
from stagedflow._ir.views import Cond, Scan, While, view

# Bit `i` is set if a value is batched along `vmap` number `i`.
BatchMask = int


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    """`aval` is the type of one batch element."""

    aval: Aval
    mask: BatchMask
    batch_size: int
    # XLA transposes such a result by swapping the operands of the dot.
    is_dot_result: bool = False

    @cached_property
    def element_count(self) -> int:
        return self.batch_size * array_sizes.count_elements(self.aval)

    @cached_property
    def byte_count(self) -> int:
        return self.batch_size * array_sizes.count_bytes(self.aval)


@dataclasses.dataclass(frozen=True, eq=False)
class Operation:
    """`bodies` are in the order of the view's bodies. `predicate_batch_size` is that of a while loop or a cond."""

    eqn: Eqn
    name: str
    kind: Kind
    operands: Sequence[Tensor]
    results: Sequence[Tensor]
    batch_size: int
    bodies: Sequence[Computation] = ()
    predicate_batch_size: int = 1

    @property
    def result_element_count(self) -> int:
        return sum(result.element_count for result in self.results)

    @property
    def operand_element_count(self) -> int:
        return sum(operand.element_count for operand in self.operands)

    @property
    def update(self) -> Tensor:
        """The operand that an indexed write stores."""
        return self.operands[1 if self.name == "dynamic_update_slice" else 2]


@dataclasses.dataclass(frozen=True, eq=False)
class Computation:
    inputs: Sequence[Tensor]
    operations: Sequence[Operation]
    outputs: Sequence[Tensor]

    def walk(self) -> Iterator[Operation]:
        for operation in self.operations:
            yield operation
            for body in operation.bodies:
                yield from body.walk()


def _merge_masks(masks: Iterable[BatchMask]) -> BatchMask:
    return functools.reduce(operator.or_, masks, 0)


def _get_masks(tensors: Iterable[Tensor]) -> list[BatchMask]:
    return [tensor.mask for tensor in tensors]


class _Builder:
    def __init__(self, axis_sizes: tuple[int, ...]) -> None:
        self.axis_sizes = axis_sizes
        self.operations: list[Operation] = []

    def get_batch_size(self, mask: BatchMask) -> int:
        return math.prod(size for axis, size in enumerate(self.axis_sizes) if mask >> axis & 1)

    def create_tensors(self, avals: Iterable[Aval], masks: Iterable[BatchMask]) -> list[Tensor]:
        return [Tensor(aval, mask, self.get_batch_size(mask)) for aval, mask in zip(avals, masks, strict=True)]

    def build_body(self, jaxpr: Jaxpr, masks: Iterable[BatchMask]) -> Computation:
        return build_computation(jaxpr, tuple(masks), self.axis_sizes)

    def inline(self, jaxpr: Jaxpr, inputs: Sequence[Tensor]) -> list[Tensor]:
        tensors = dict(zip(jaxpr.invars, inputs, strict=True))

        def get_tensor(atom: Atom) -> Tensor:
            return (tensors.get(atom) if isinstance(atom, Var) else None) or Tensor(atom.aval, 0, 1)

        for eqn in jaxpr.eqns:
            results = self.add_equation(eqn, [get_tensor(atom) for atom in eqn.invars])
            tensors.update(zip(eqn.outvars, results, strict=True))
        return [get_tensor(atom) for atom in jaxpr.outvars]

    def _build_scan(self, scan: Scan, masks: list[BatchMask]) -> tuple[Computation, list[BatchMask]]:
        """Return the body at the fixed point of the carry's masks, and the masks of the results."""
        carry = slice(len(scan.consts), len(scan.consts) + len(scan.carry))
        while True:
            body = self.build_body(scan.body, masks)
            outputs = _get_masks(body.outputs)
            merged = [a | b for a, b in zip(masks[carry], outputs[: len(scan.carry)], strict=True)]
            if merged == masks[carry]:
                return body, [*merged, *outputs[len(merged) :]]
            masks[carry] = merged

    def _build_while(self, loop: While, masks: list[BatchMask]) -> tuple[list[Computation], list[BatchMask]]:
        """Return the body and the condition at the fixed point of the carry's masks, and those masks."""
        start, end = len(loop.cond_consts), len(loop.cond_consts) + len(loop.consts)
        carry = masks[end:]
        while True:
            body = self.build_body(loop.body, [*masks[start:end], *carry])
            condition = self.build_body(loop.cond, [*masks[:start], *carry])
            merged = [a | b.mask | condition.outputs[0].mask for a, b in zip(carry, body.outputs, strict=True)]
            if merged == carry:
                return [body, condition], carry
            carry = merged

    def add_equation(self, eqn: Eqn, operands: Sequence[Tensor]) -> list[Tensor]:
        name, kind, masks = traits.get_name(eqn), traits.get_kind(eqn), _get_masks(operands)
        if kind is Kind.CALL or name == "custom_linear_solve":
            callee = traits.get_callee(eqn) or inlining.get_inlinable_body(eqn)
            if callee is not None and len(callee.invars) == len(operands):
                return self.inline(callee, operands)
        mask, predicate_mask = _merge_masks(masks), 0
        result_masks, bodies = [mask] * len(eqn.outvars), []
        if isinstance(control := view(eqn), Scan):
            body, result_masks = self._build_scan(control, masks)
            bodies = [body]
        elif isinstance(control, While):
            bodies, result_masks = self._build_while(control, masks)
            predicate_mask = bodies[1].outputs[0].mask
        elif isinstance(control, Cond):
            # A batched index batches every operand of the branches.
            predicate_mask = masks[0]
            bodies = [self.build_body(branch, (m | predicate_mask for m in masks[1:])) for branch in control.branches]
            by_result = zip(*(_get_masks(body.outputs) for body in bodies), strict=True)
            result_masks = [_merge_masks(branch_masks) | predicate_mask for branch_masks in by_result]
        elif kind in (Kind.CONTROL, Kind.CALL, Kind.OTHER):
            bodies = [self.build_body(body, [mask] * len(body.invars)) for body in traits.get_subjaxprs(eqn)]
        results = self.create_tensors((var.aval for var in eqn.outvars), result_masks)
        if kind is Kind.DOT:
            results = [dataclasses.replace(result, is_dot_result=True) for result in results]
            # XLA rewrites an outer product as a multiplication, which it fuses.
            (contracting_axes, _), _ = eqn.params["dimension_numbers"]
            kind = Kind.CHEAP if all(get_array_type(eqn.invars[0]).shape[i] == 1 for i in contracting_axes) else kind
        elif name == "transpose" and operands[0].is_dot_result:
            kind = Kind.FREE
        batch_size, predicate_batch_size = self.get_batch_size(mask), self.get_batch_size(predicate_mask)
        self.operations.append(Operation(eqn, name, kind, operands, results, batch_size, bodies, predicate_batch_size))
        return results


@context_free_weak_cache
def build_computation(jaxpr: Jaxpr, masks: tuple[BatchMask, ...], axis_sizes: tuple[int, ...]) -> Computation:
    """`masks` has an entry for each input of `jaxpr`, and `axis_sizes` one for each `vmap`."""
    builder = _Builder(axis_sizes)
    inputs = builder.create_tensors(jaxpr.in_avals, masks)
    outputs = builder.inline(jaxpr, inputs)
    return Computation(inputs, builder.operations, outputs)


def build_operations(eqn: Eqn, masks: Sequence[BatchMask], axis_sizes: tuple[int, ...]) -> list[Operation]:
    """Return the operations of one equation. There are several if it is a call."""
    builder = _Builder(axis_sizes)
    builder.add_equation(eqn, builder.create_tensors((atom.aval for atom in eqn.invars), masks))
    return builder.operations


@dataclasses.dataclass(frozen=True)
class DotShape:
    """A dot as `batch` multiplications of a `rows` x `depth` matrix by a `depth` x `columns` matrix."""

    batch: int
    rows: int
    depth: int
    columns: int

    @classmethod
    def from_operation(cls, dot: Operation) -> DotShape:
        """A `vmap` of one operand adds rows or columns, and a `vmap` of both adds to the batch."""
        (contracting_axes, _), (batch_axes, _) = dot.eqn.params["dimension_numbers"]
        lhs, rhs = dot.operands
        shape = [
            size if isinstance(size, int) else array_sizes.SYMBOLIC_DIMENSION_SIZE
            for size in getattr(lhs.aval, "shape", ())
        ]
        depth = max(math.prod(shape[axis] for axis in contracting_axes), 1)
        common_batch_size = lhs.batch_size * rhs.batch_size // max(dot.batch_size, 1)
        batch = max(math.prod(shape[axis] for axis in batch_axes) * common_batch_size, 1)
        return cls(batch, lhs.element_count // (batch * depth), depth, rhs.element_count // (batch * depth))

    @property
    def multiply_count(self) -> int:
        return self.batch * self.rows * self.depth * self.columns
