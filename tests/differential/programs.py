"""A test case as plain data.

A program reads and writes registers, each of which has one type and is always initialized, so removing any statement
gives a valid program. The first letter of a register gives its kind:

    s scalar    v vector    m matrix    b buffer of vectors    h buffer of scalars
    i integer   k PRNG key  w vector in another precision      z an array of any shape and type

`v0*` is an input with a row like `v0` for each step. The guard `g` is positive in active code, and negative in a branch
that is not taken or a step past the end. `element_index` enumerates the batch elements of all vmaps.
"""

import dataclasses
import math

import jax.numpy as jnp

FLOAT_KINDS = "svmbhw"
DYNAMIC_LOOPS = ("while_loop", "dynamic_fori", "scan_while")
DERIVATIVES = ("jvp", "linearize", "grad")


class _Record:
    def __repr__(self):
        changed_fields = [f for f in dataclasses.fields(self) if getattr(self, f.name) != f.default]
        format_field = lambda f: (
            ("" if f.default is dataclasses.MISSING else f"{f.name}=") + repr(getattr(self, f.name))
        )
        return f"{type(self).__name__}({', '.join(map(format_field, changed_fields))})"

    def replace(self, **changes):
        return dataclasses.replace(self, **changes)


frozen_dataclass = dataclasses.dataclass(frozen=True, repr=False)


@frozen_dataclass
class Apply(_Record):
    operation: str
    result: str
    args: tuple[str, ...]
    # For an operation that draws random parameters.
    seed: int = 0


@frozen_dataclass
class Block(_Record):
    """Control flow. Of the registers that its bodies write, only `carry` and `ys` are visible outside.

    The integer register `control` selects the branch or the trip count, and `counter` receives the step index.
    """

    kind: str
    bodies: tuple[tuple["Apply | Block", ...], ...]
    carry: tuple[str, ...] = ()
    xs: tuple[str, ...] = ()
    ys: tuple[str, ...] = ()
    length: int = 2
    control: str = "i0"
    counter: str | None = None
    tree: str = "tuple"
    # The loop never ends where `g` is negative.
    hangs_if_inactive: bool = False
    options: tuple[tuple[str, int], ...] = ()


@frozen_dataclass
class Layer(_Record):
    """A transformation. `names` are the inputs that it differentiates or maps."""

    kind: str
    names: tuple[str, ...] = ()
    size: int = 2
    last_axis: bool = False
    keeps_values: bool = False


@frozen_dataclass
class Case(_Record):
    """`layers` lists the innermost first. With `written_in_lax`, one is `optimize`, which `installed` may replace."""

    body: tuple[Apply | Block, ...]
    outputs: tuple[str, ...]
    layers: tuple[Layer, ...] = ()
    written_in_lax: bool = False
    width: int = 3
    # The row count of a buffer of vectors. A buffer of scalars has about twice as many.
    row_count: int = 9
    dtype: str = "float32"
    other_dtype: str = "bfloat16"
    x64: bool = False
    extra_type: tuple[str, tuple[int, ...]] = ("int8", (2,))
    keys: str = "threefry2x32"
    partitionable: bool = True
    special_values: bool = False
    data_seed: int = 0
    tuning: tuple[tuple[str, float], ...] = ()
    disabled: tuple[str, ...] = ()
    installed: bool = False

    def has_layer(self, *kinds):
        return any(layer.kind in kinds for layer in self.layers)

    @property
    def batch_size(self):
        return math.prod(layer.size for layer in self.layers if layer.kind == "vmap")

    def shape_of(self, name):
        """Return the shape of register `name` in one batch element."""
        n, key = self.width, (2 if self.keys == "threefry2x32" else 4,)
        buffers = {"b": (self.row_count, n), "h": (2 * self.row_count + 2,)}
        shape = {"v": (n,), "w": (n,), "m": (n, n), "z": self.extra_type[1], "k": key, **buffers}.get(name[0], ())
        lengths = [s.length for s in iterate_statements(self.body) if isinstance(s, Block) and name[:-1] in s.xs]
        return (max(lengths), *shape) if name.endswith("*") else shape

    def dtype_of(self, name):
        floats = dict.fromkeys(FLOAT_KINDS + "g", self.dtype)
        return jnp.dtype(
            {**floats, "w": self.other_dtype, "z": self.extra_type[0], "k": "uint32"}.get(name[0], "int32")
        )


def iterate_statements(body):
    """Yield the statements of `body` recursively."""
    for statement in body:
        yield statement
        for inner in getattr(statement, "bodies", ()):
            yield from iterate_statements(inner)


def get_input_names(body, outputs=()):
    names = {name for name in outputs if not name.startswith("ys")}
    for s in iterate_statements(body):
        if isinstance(s, Apply):
            names.update(s.args)
        else:
            names.update(s.carry, s.ys, [s.control], (f"{name}*" for name in s.xs))
    return sorted(names - {"g"} | {"element_index"})


def estimate_executed_statements(body):
    """Estimate the number of statements that one batch element executes."""
    get_repeat_count = lambda s: 1 / len(s.bodies) if s.kind in ("cond", "switch") else max(s.length, 1)
    count_executed = lambda s: (
        1 if isinstance(s, Apply) else 2 + get_repeat_count(s) * (1 + sum(map(estimate_executed_statements, s.bodies)))
    )
    return sum(map(count_executed, body))
