"""The instruction set of the loop IR. Results that LLVM leaves undefined are undefined here too."""

from typing import NamedTuple


class Opcode(NamedTuple):
    """`kinds` are the NumPy kinds that its first operand may have. The other fields are for cost models."""

    kinds: str = "fiub"
    # The execution unit, and how many of its issue slots one register takes.
    unit: str = "arithmetic"
    slots: int = 1
    # In cycles, for floating-point operands.
    latency: int = 1


COMPARISONS = ("EQ", "NE", "LT", "LE", "GT", "GE")
# All operands have one type. The result has it too, except that a comparison gives a boolean.
ELEMENTWISE = {
    **dict.fromkeys(["add", "subtract", "multiply"], Opcode(latency=4)),
    "fma": Opcode("f", "fma", latency=4),
    # Both propagate NaNs, which takes several instructions.
    **dict.fromkeys(["maximum", "minimum"], Opcode(slots=3, latency=4)),
    **dict.fromkeys(["and", "or", "xor"], Opcode("iub")),
    **dict.fromkeys(["negate", "abs", "copysign"], Opcode("f")),
    **dict.fromkeys(["floor", "ceil", "round_nearest_even"], Opcode("f", latency=4)),
    "round_nearest_afz": Opcode("f", slots=4, latency=10),
    **dict.fromkeys(["divide", "sqrt"], Opcode("f", "divide", latency=12)),
    **dict.fromkeys(["integer_divide", "integer_remainder"], Opcode("iu", "divide")),
    **dict.fromkeys(["popcnt", "count_leading_zeros", "shl", "lshr", "ashr"], Opcode("iu")),
    **dict.fromkeys(COMPARISONS, Opcode(latency=2)),
}
# Reads take a scalar offset, and writes the stored value before it. A gather or scatter then takes each lane's offset.
READS = {
    "load": Opcode(unit="load", latency=5),
    "strided_load": Opcode(unit="load", slots=4, latency=10),
    "gather": Opcode(unit="gather", latency=20),
}
WRITES = {
    "store": Opcode(unit="store", latency=4),
    "strided_store": Opcode(unit="scatter"),
    "scatter": Opcode(unit="scatter"),
}
# Barriers for the threads of a block, and for those of all blocks in a group.
BLOCK_BARRIER, GROUP_BARRIER = "block_barrier", "group_barrier"
# They enclose a divergent region, and generate no code.
ENTER_REGION, EXIT_REGION = "enter_region", "exit_region"
OPCODES = {
    **ELEMENTWISE,
    **READS,
    **WRITES,
    "select": Opcode("b", latency=2),
    # To the result's type: `convert` preserves the value, and `bitcast` the bits.
    "convert": Opcode(latency=4),
    "bitcast": Opcode(slots=0, latency=0),
    # Between a float and the bits of a float16.
    **dict.fromkeys(["encode_float16", "decode_float16"], Opcode(unit="half_conversion", latency=6)),
    # The vector 0, 1, 2, and so on.
    "lane_indices": Opcode(slots=0, latency=0),
    "splat": Opcode(unit="shuffle", latency=3),
    # Its attribute lists the source lane of each result lane. Those of a second operand follow the first's.
    "shuffle": Opcode(unit="shuffle", latency=3),
    "build_vector": Opcode(unit="shuffle", latency=6),
    "any_lane": Opcode("b", latency=4),
    "prefetch": Opcode(unit="load"),
    "call": Opcode(unit="call"),
    "library_call": Opcode(unit="call"),
    # All lanes of a warp run these together. The first returns a 32-bit integer from the lane that its second operand
    # names. The second takes the fragments of TF32 matrices of 16 by 8 and 8 by 8, and those of an accumulator.
    **dict.fromkeys(["warp_shuffle", "warp_matmul"], Opcode()),
    **dict.fromkeys([BLOCK_BARRIER, GROUP_BARRIER, ENTER_REGION, EXIT_REGION, "return"], Opcode(slots=0)),
}
