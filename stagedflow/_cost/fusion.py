"""An approximation of XLA's loop fusion: which operations run in one loop nest, and which values reach memory."""

import collections
import dataclasses

from stagedflow._cost.operations import Computation, Operation, Tensor
from stagedflow._ir.trait_table import Kind

_EXPENSIVE = frozenset({Kind.MODERATE, Kind.EXPENSIVE, Kind.RANDOM})
_FUSIBLE_PRODUCERS = _EXPENSIVE | {Kind.FREE, Kind.MOVE, Kind.CHEAP, Kind.READ}
_FUSIBLE_CONSUMERS = _FUSIBLE_PRODUCERS | {Kind.REDUCTION, Kind.WRITE}
# A cheap operation is duplicated into at most this many fusions.
_MAX_DUPLICATES = 4


@dataclasses.dataclass(eq=False)
class Fusion:
    """Only the results of `root` are stored. An operation that cannot be fused is a fusion of its own."""

    root: Operation
    operations: list[Operation] = dataclasses.field(default_factory=list)
    # The number of bytes that are read from each tensor in memory.
    loads: dict[Tensor, int] = dataclasses.field(default_factory=dict)

    @property
    def stored_bytes(self) -> int:
        if self.root.kind is Kind.WRITE:
            return self.root.update.byte_count
        return sum(result.byte_count for result in self.root.results)

    @property
    def accessed_bytes(self) -> int:
        return self.stored_bytes + sum(self.loads.values())

    @property
    def is_bitcast(self) -> bool:
        return all(map(_is_bitcast, self.operations))


def _is_bitcast(operation: Operation) -> bool:
    return operation.kind is Kind.FREE and operation.result_element_count <= operation.operand_element_count


def _is_fusible_use(user: Operation, tensor: Tensor) -> bool:
    """The destination of an indexed write must be in memory."""
    return user.kind in _FUSIBLE_CONSUMERS and not (user.kind is Kind.WRITE and user.operands[0] is tensor)


def _count_loaded_bytes(user: Operation, index: int) -> int:
    """The bytes that `user` reads of its operand `index`."""
    if index == 0 and (user.kind is Kind.READ or user.name == "slice"):
        return min(user.operands[0].byte_count, user.results[0].byte_count)
    if index == 0 and user.kind is Kind.WRITE:
        return 0 if user.name == "dynamic_update_slice" else user.update.byte_count
    return user.operands[index].byte_count


def find_fusions(computation: Computation) -> list[Fusion]:
    """Return the fusions of the top level of `computation`, without dead code."""
    users: dict[Tensor, list[Operation]] = collections.defaultdict(list)
    fusions_by_operation: dict[Operation, list[Fusion]] = {}
    outputs, fusions = set(computation.outputs), []

    def find_consumers(operation: Operation) -> list[Fusion] | None:
        """Return the fusions that compute `operation`, or None if it is the root of its own."""
        if operation.eqn.effects or not outputs.isdisjoint(operation.results):
            return None
        uses = [(user, result) for result in operation.results for user in users[result]]
        consumers = list(dict.fromkeys(fusion for user, _ in uses for fusion in fusions_by_operation[user]))
        if not uses:
            return []
        if operation.kind not in _FUSIBLE_PRODUCERS or not all(_is_fusible_use(*use) for use in uses):
            return None
        if operation.kind not in _EXPENSIVE:
            return consumers if len(consumers) <= _MAX_DUPLICATES or operation.kind is Kind.FREE else None
        # An expensive operation is neither duplicated nor evaluated again for each element of a broadcast.
        is_broadcast = any(user.result_element_count > operation.result_element_count for user, _ in uses)
        return None if is_broadcast or len(consumers) > 1 else consumers

    for operation in reversed(computation.operations):
        if (consumers := find_consumers(operation)) is None:
            consumers = [Fusion(operation)]
            fusions += consumers
        fusions_by_operation[operation] = consumers
        for fusion in consumers:
            fusion.operations.append(operation)
            for result in operation.results:
                fusion.loads.pop(result, None)
            for index, operand in enumerate(operation.operands):
                fusion.loads[operand] = max(fusion.loads.get(operand, 0), _count_loaded_bytes(operation, index))
        for operand in operation.operands if consumers else ():
            users[operand].append(operation)
    return [fusion for fusion in reversed(fusions) if not fusion.is_bitcast]
