"""Predicated execution of a `cond`: each branch runs on the whole batch, and a mask selects its results."""

import dataclasses
import enum
import functools
from collections.abc import Container, Sequence

import numpy as np
from jax import Array, lax

from stagedflow._compat import jaxprs
from stagedflow._compat.avals import typeof
from stagedflow._compat.jaxprs import Eqn, Jaxpr
from stagedflow._compat.properties import cached_property
from stagedflow._ir import dataflow, inlining, traits, values, walk
from stagedflow._ir.array_sizes import count_total_elements
from stagedflow._ir.batch import Batch
from stagedflow._ir.lists import filter_list
from stagedflow._ir.views import Cond
from stagedflow._rules.vmap import batch_elements, custom_derivatives, inactive_elements, masked_writes
from stagedflow._rules.vmap.batch_elements import Arrays

# The maximum number of unbatched floats that a gradient may broadcast to every batch element.
MAX_BROADCAST_FLOATS = 16


class Isolation(enum.Enum):
    """What an inactive element must not affect."""

    VALUES = 0
    DERIVATIVES = 1  # it contributes zero to every gradient
    UNSAFE_DERIVATIVES = 2  # also custom derivative rules, which may contain loops or callbacks


def _and_flags(left: Sequence[bool], right: Sequence[bool]) -> list[bool]:
    return [a and b for a, b in zip(left, right, strict=True)]


def _subtract_flags(left: Sequence[bool], right: Sequence[bool]) -> list[bool]:
    return [a and not b for a, b in zip(left, right, strict=True)]


def _mask_tangents(keep: Array, args: Arrays, is_masked: Sequence[bool]) -> list[Array]:
    return [values.stop_gradient_unless(keep, x) if flag else x for x, flag in zip(args, is_masked, strict=True)]


@dataclasses.dataclass(frozen=True)
class BatchedBranches:
    """Batch element `i` evaluates `bodies[index[i]]` on its slice of `args`."""

    batch: Batch  # of `args`
    bodies: Sequence[Jaxpr]
    index: Array
    args: Arrays
    isolation: Isolation

    @property
    def is_differentiated(self) -> bool:
        return self.isolation is not Isolation.VALUES

    @cached_property
    def buffers(self) -> dict[int, int]:
        """The input index for each output that is updated by masked writes."""
        if self.is_differentiated and any(map(traits.has_custom_derivatives, self.bodies)):
            return {}
        is_unsafe = map(any, zip(*map(inactive_elements.find_unsafe_inputs, self.bodies), strict=True))
        is_guarded = [flag or not is_batched for flag, is_batched in zip(is_unsafe, self.batch.is_batched, strict=True)]
        return masked_writes.find_buffers(self.bodies, is_guarded, allow_reads=not self.is_differentiated)

    @property
    def _batch_with_mask(self) -> Batch:
        return self.batch.with_batched_flags([True, *self.batch.is_batched])

    def has_large_unbatched_floats(self, branch: Jaxpr) -> bool:
        unbatched = set(dataflow.find_free_variables(branch.eqns)).intersection(
            filter_list(branch.invars, self.batch.is_batched, False)
        )
        return count_total_elements(var for var in unbatched if values.is_inexact(var.aval)) > MAX_BROADCAST_FLOATS

    def _has_unsafe_rules(self, branch: Jaxpr) -> bool:
        return self.isolation is Isolation.UNSAFE_DERIVATIVES and traits.has_custom_derivatives(branch)

    def _needs_active_element(self, branch: Jaxpr) -> bool:
        """Return whether `branch` must be skipped if no element takes it. On a GPU that test synchronizes the host."""
        return not traits.is_speculatable(branch) or self._has_unsafe_rules(branch)

    def _needs_source(self, branch: Jaxpr) -> bool:
        has_large_cotangents = self.is_differentiated and self.has_large_unbatched_floats(branch)
        return has_large_cotangents or self._needs_active_element(branch)

    def _run_mirrored(self, branch: Jaxpr, active: Array) -> list[Array]:
        """Inactive elements repeat the source element in the derivatives too, so unbatched floats are broadcast."""
        is_used = dataflow.find_used_inputs(branch)
        is_float = _and_flags(is_used, list(map(values.is_inexact, branch.in_avals)))
        is_batched = [a or b for a, b in zip(is_float, self.batch.is_batched, strict=True)]
        args = self._batch_with_mask.map_to(is_batched, lambda _, *inputs: inputs, active, *self.args)
        args = inactive_elements.fill_inactive(active, args, _subtract_flags(_and_flags(is_used, is_batched), is_float))
        args = [
            inactive_elements.mirror_input(active, x) if flag else x for x, flag in zip(args, is_float, strict=True)
        ]
        outputs = batch_elements.map_jaxpr(self.batch.with_batched_flags(is_batched), branch, *args)
        return [inactive_elements.mirror_output(active, y) if values.is_inexact(typeof(y)) else y for y in outputs]

    def _run_branch(self, branch_index: int, args: Arrays) -> list[Array]:
        """Evaluate one branch on the whole batch."""
        branch, active = self.bodies[branch_index], lax.eq(self.index, np.int32(branch_index))
        if self._has_unsafe_rules(branch) and not self.has_large_unbatched_floats(branch):
            return self._run_mirrored(branch, active)
        is_guarded = (
            dataflow.find_used_inputs(branch)
            if self.is_differentiated
            else inactive_elements.find_unsafe_inputs(branch)
        )
        is_guarded = [flag and i not in self.buffers.values() for i, flag in enumerate(is_guarded)]
        if has_source := self._needs_source(branch):
            args = inactive_elements.fill_inactive(active, args, _and_flags(is_guarded, self.batch.is_batched))
        if has_source and not self._needs_active_element(branch):
            # If no element is active there is no source, and the cotangents of unbatched floats may be NaN.
            args = _mask_tangents(lax.reduce_or(active, [0]), args, _subtract_flags(is_guarded, self.batch.is_batched))

        def run_element(is_active: Array, *inputs: Array) -> list[Array]:
            if not has_source:
                inputs = tuple(_mask_tangents(is_active, inputs, is_guarded))
            elif self.is_differentiated and any(map(custom_derivatives.has_custom_vjp, branch.eqns)):
                return _run_with_masked_vjps(is_active, branch, *inputs)
            return masked_writes.run_masked(self.buffers, is_active, branch, *inputs)

        return self._batch_with_mask.map(run_element, active, *args)

    def run_masked(
        self, skippable: Container[int] = (), taken: Container[int] = (), excluded: Container[int] = ()
    ) -> Arrays:
        """Return the results of all batch elements, except those that take a branch in `excluded`.

        A branch that is in `skippable` or is not speculatable runs only if some element takes it. That is known to hold
        for the branches in `taken`.
        """
        included = [i for i in range(len(self.bodies)) if i not in excluded]
        out_avals = self.bodies[0].out_avals

        def merge_branch(branch_index: int, outputs: Arrays | None) -> list[Array]:
            buffers = {source: outputs[k] for k, source in self.buffers.items()} if outputs else {}
            results = self._run_branch(branch_index, [buffers.get(i, x) for i, x in enumerate(self.args)])
            if outputs is not None:
                active = lax.eq(self.index, np.int32(branch_index))
                results = [
                    y if k in self.buffers else values.select(active, y, outputs[k]) for k, y in enumerate(results)
                ]
            return list(map(values.cast_like, results, out_avals))

        def forward_outputs(outputs: Arrays | None) -> list[Array]:
            if outputs is not None:
                return list(outputs)
            zeros = batch_elements.create_zeros(self.batch.with_batched_flags([True]), out_avals, self.index)
            return [self.args[self.buffers[k]] if k in self.buffers else y for k, y in enumerate(zeros)]

        conditional = [
            i for i in included if i not in taken and (i in skippable or self._needs_active_element(self.bodies[i]))
        ]
        # Unconditional branches come last, so that XLA can fuse them with their select without storing their results.
        outputs = None
        for i in conditional:
            cases = [functools.partial(forward_outputs, outputs), functools.partial(merge_branch, i, outputs)]
            outputs = Cond.trace(lax.reduce_or(self.index == i, [0]), cases).bind()
        for i in included:
            outputs = outputs if i in conditional else merge_branch(i, outputs)
        return forward_outputs(outputs)


def _run_with_masked_vjps(is_active: Array, branch: Jaxpr, *args: Array) -> list[Array]:
    """Evaluate one element of `branch`. Unless `is_active`, the cotangents that custom VJP rules return are dropped."""

    def mask_custom_vjp(eqn: Eqn, inputs: list[Array]) -> list[Array] | None:
        if not custom_derivatives.has_custom_vjp(eqn):
            return None
        return jaxprs.run_eqn(eqn, [values.stop_gradient_unless(is_active, x) for x in inputs])

    return walk.evaluate(inlining.inline_jits(branch), args, mask_custom_vjp)
