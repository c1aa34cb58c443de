"""The structure of a generated program, its operands, and estimates of its run time and memory with `jax.lax`."""

import math
import random
from dataclasses import dataclass, field

LOOP_WEIGHTS = {"scan": 4, "fori": 2, "while": 1, "uneven_while": 2, "map": 1}
BATCHING_WEIGHTS = {"unbatched": 4, "vmap": 4, "axis": 2}
GRADIENT_PROBABILITY = 0.29  # among the loops other than while loops, which lax cannot differentiate
WIDTHS = (3, 4, 6, 8, 10, 16, 20, 32, 48, 64, 100, 128, 200, 256, 384, 512)
BATCH_SIZES = (4, 8, 16, 32, 50, 64, 128, 256, 500, 1024, 4096)
MAX_STATE_SIZE = 2**17
MAX_BATCHED_STATE_SIZE = 2**18
# XLA compiles a loop over so few numbers to one function, without a dispatch for each operation.
MAX_FUSED_LOOP_SIZE = 16
DISPATCH_NANOSECONDS = 40
MEMORY_NANOSECONDS = 0.2  # to read and write one number


@dataclass(frozen=True)
class Operand:
    """`kind` is "parameter" (differentiated), "table", "indices", "sequence" (one slice per step) or "buffer"."""

    kind: str
    shape: tuple[int, ...]
    scale: float  # the standard deviation, or the exclusive upper bound of indices
    is_batched: bool


@dataclass
class Specification:
    """Drawing an operation adds its operands, its label and its cost to this."""

    generator: random.Random
    loop: str
    batching: str
    is_differentiated: bool
    dtype: str
    batch_size: int
    has_batched_weights: bool
    shape: tuple[int, ...]  # of the state of one batch element
    output: str  # what each step returns: "none", "sum" or "state"
    step_count: int = 0
    operands: list[Operand] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    operation_count: int = 0
    element_nanoseconds: float = 0.0  # for one step of one batch element
    fixed_nanoseconds: float = 0.0
    temporary_size: int = 0
    uses_cursor: bool = False

    @property
    def size(self):
        return math.prod(self.shape)

    def add_operand(self, kind, *shape, scale=1.0):
        """Return the index of a new operand."""
        is_batched = self.batching != "unbatched" and (kind in ("sequence", "buffer") or self.has_batched_weights)
        self.operands.append(Operand(kind, shape, scale, is_batched))
        return len(self.operands) - 1

    def add_cost(self, label, operation_count, element_nanoseconds, fixed_nanoseconds=0.0, temporary_size=0):
        self.labels.append(label)
        self.operation_count += operation_count
        self.element_nanoseconds += element_nanoseconds
        self.fixed_nanoseconds += fixed_nanoseconds
        self.temporary_size += temporary_size

    def count_numbers(self, *kinds):
        operands = [operand for operand in self.operands if operand.kind in kinds]
        return sum(math.prod(x.shape) * (self.batch_size if x.is_batched else 1) for x in operands)

    def estimate_step_nanoseconds(self):
        batched_size = self.batch_size * self.size
        is_fused = batched_size + self.count_numbers("parameter", "table", "buffer") <= MAX_FUSED_LOOP_SIZE
        dispatch = self.operation_count * (3 if is_fused else DISPATCH_NANOSECONDS) + self.fixed_nanoseconds
        copied_size = batched_size * (3 if self.output == "state" else 1)
        if self.loop == "uneven_while":
            # lax selects between the old and the new value of the whole carry.
            copied_size += batched_size + 2 * self.count_numbers("buffer")
        if self.is_differentiated:
            copied_size += self.count_numbers("parameter") + batched_size * self.operation_count // 3
        total = dispatch + self.batch_size * self.element_nanoseconds + MEMORY_NANOSECONDS * copied_size
        return total * (3 if self.is_differentiated else 1)

    def estimate_bytes(self):
        """Count the operands, the stacked outputs and the residuals of the backward pass."""
        state_count = (self.output == "state") + (self.loop == "map") + self.is_differentiated * len(self.labels)
        element_size = state_count * self.size + self.is_differentiated * self.temporary_size + (self.output == "sum")
        step_size = self.count_numbers("sequence") + self.batch_size * element_size
        fixed_size = self.count_numbers("parameter", "table", "indices", "buffer")
        fixed_size += self.batch_size * (self.size + self.temporary_size)
        return 4 * (fixed_size + self.step_count * step_size)

    def format_name(self):
        words = ["grad"] * self.is_differentiated
        if self.batching != "unbatched":
            words.append(f"{self.batching}{self.batch_size}{'_batched_weights' * self.has_batched_weights}")
        words += [f"{self.loop}{self.step_count}", f"{self.dtype}[{','.join(map(str, self.shape))}]"]
        return " ".join([*words, "+".join(self.labels), *[f"stack_{self.output}"] * (self.output != "none")])


def draw_weighted(generator, weights):
    return generator.choices(list(weights), list(weights.values()))[0]


def draw_log_uniform(generator, low, high):
    return round(low * (high / low) ** generator.random())


def _draw_shape(generator, rank, max_size):
    while True:
        shape = tuple(generator.choice(WIDTHS) for _ in range(rank))
        if rank == 1 and generator.random() < 0.2:
            shape = (draw_log_uniform(generator, 1000, MAX_STATE_SIZE),)
        if math.prod(shape) <= max_size:
            return shape


def draw_specification(structure_generator, generator):
    """Draw the loop structure from `structure_generator` and the sizes from `generator`."""
    loop = draw_weighted(structure_generator, LOOP_WEIGHTS)
    batching = "vmap" if loop == "uneven_while" else draw_weighted(structure_generator, BATCHING_WEIGHTS)
    is_differentiated = "while" not in loop and structure_generator.random() < GRADIENT_PROBABILITY
    rank = draw_weighted(structure_generator, {0: 1, 1: 5, 2: 5 if batching == "unbatched" else 2})
    has_batched_weights = batching != "unbatched" and structure_generator.random() < 0.3
    dtype = draw_weighted(structure_generator, {"float32": 19, "float16": 0 if is_differentiated else 1})
    batch_size = 1 if batching == "unbatched" else generator.choice(BATCH_SIZES)
    shape = _draw_shape(generator, rank, min(MAX_STATE_SIZE, MAX_BATCHED_STATE_SIZE // batch_size))
    output = generator.choice({"scan": ["none", "sum", "state"], "map": ["sum", "state"]}.get(loop, ["none"]))
    return Specification(
        generator, loop, batching, is_differentiated, dtype, batch_size, has_batched_weights, shape, output
    )
