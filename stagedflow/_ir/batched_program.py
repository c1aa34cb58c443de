"""One batch element's program and the `vmap`s around it, which cannot be recovered from the batched equations."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from stagedflow._compat.jaxprs import Eqn, Jaxpr
from stagedflow._compat.transforms import AxisData, Dims
from stagedflow._ir.definition import get_untransformed_call

# An array's batch axis for each `vmap`, or None. The outermost is first, and each index excludes the preceding axes.
BatchAxes = tuple[int | None, ...]


def _prepend_dims(dims: Dims, inner_axes: Sequence[BatchAxes]) -> list[BatchAxes]:
    return [(dim, *axes) for dim, axes in zip(dims, inner_axes, strict=True)]


@dataclasses.dataclass(frozen=True, eq=False)
class BatchedProgram:
    """`jaxpr` under the nested `vmaps`, with the batch axes of each of its `operands` and `results`."""

    jaxpr: Jaxpr
    vmaps: tuple[AxisData, ...]
    operands: Sequence[BatchAxes]
    results: Sequence[BatchAxes]
    # The batch elements are tiles of arrays whose layouts the user chose, and not those of a `vmap` rule.
    is_tiling: bool = False
    # The estimated time of the kernels in `jaxpr`, which a cost model cannot see into.
    kernel_seconds: float = 0

    @classmethod
    def create_unbatched(cls, jaxpr: Jaxpr) -> BatchedProgram:
        """Return the program of `jaxpr` under no `vmap`."""
        return cls(jaxpr, (), [()] * len(jaxpr.invars), [()] * len(jaxpr.outvars))

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(vmap.size for vmap in self.vmaps)

    @property
    def batch_size(self) -> int:
        return math.prod(self.sizes)

    def add_vmap(self, vmap: AxisData, operands: Dims, results: Dims) -> BatchedProgram:
        """Return the program under an outer `vmap`, which batches these axes of the `operands` and `results`."""
        operand_axes, result_axes = _prepend_dims(operands, self.operands), _prepend_dims(results, self.results)
        return BatchedProgram(self.jaxpr, (vmap, *self.vmaps), operand_axes, result_axes)

    def __repr__(self) -> str:
        return f"<batch of {' x '.join(map(str, self.sizes))}>"


def locate_axes(axes: BatchAxes, element_rank: int) -> tuple[list[int | None], list[int]]:
    """Return the indices, in the batched array, of each `vmap`'s axis and of one batch element's axes."""
    remaining = list(range(element_rank + sum(axis is not None for axis in axes)))
    return [None if axis is None else remaining.pop(axis) for axis in axes], remaining


def get_batched_program(eqn: Eqn) -> BatchedProgram | None:
    """Return the program of `eqn`, if it is an untransformed `batched_call_p` that is a kernel candidate."""
    call = get_untransformed_call(eqn)
    program = call.params.get("program") if call and call.params.get("flow") is None else None
    return program if isinstance(program, BatchedProgram) else None
