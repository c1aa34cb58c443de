"""A random program for one batch element. It is drawn while it is traced, so each statement knows the earlier types."""

import dataclasses
import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.fuzz.drawing import DTYPES, Draw, draw_random_array, resize
from tests.fuzz.operations import GROUPS, OPERATIONS, merged

# Larger results are not used again.
_MAX_ELEMENTS = 3000
# These span the size limit for registers, and the SIMD widths.
_SHAPES = [(2, 3), (4, 4), (1, 17), (3, 9), (5, 5), (6, 17), (8, 8), (17, 2), (2, 40), (3, 67), (33, 16), (2, 600)]
_SHAPES += [(4, 13), (7, 23), (3, 31), (1, 128), (2, 131), (3, 257), (9, 70)]


@dataclasses.dataclass(frozen=True)
class Case:
    """The statements in `skipped` are omitted. Each is identified by its path, such as "2.0.1".

    On a CPU, `gpu_form` names the GPU form that is emulated, if any.
    """

    seed: int
    dtypes: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    in_axes: tuple[int | None, ...]
    batch_size: int
    width: int
    is_batch_minor: bool
    edge_probability: float
    groups: tuple[str, ...]
    control_flow_probability: float
    gpu_form: str | None
    skipped: frozenset[str] = frozenset()


def generate(seed):
    rng = random.Random(seed)
    others = [rng.choice(DTYPES[family]) for family in rng.choices("biufhc", [1, 2, 2, 4, 2, 1], k=rng.randint(1, 2))]
    (n, m), unbatched_probability = rng.choice(_SHAPES), rng.choice([0, 0.3, 0.3, 0.6, 0.6, 1])
    shapes = (), (), (m,), rng.choice([(n,), (m,), (2, 3, n)]), (n, m), (n, m)
    groups, control_flow_probability = tuple(GROUPS), 0.25
    # Memory is reused most where loops and branches update their carries, and there is little else.
    if rng.random() < 0.35:
        groups, control_flow_probability, others = ("updates", rng.choice(list(GROUPS))), 0.6, []
    elif rng.random() < 0.4:  # the operations with the most code generation strategies
        groups = ("reductions", "dots", rng.choice(list(GROUPS)))
    return Case(
        seed,
        ("int32", *others),
        shapes,
        tuple(None if rng.random() < unbatched_probability else 0 for _ in shapes),
        rng.choice([1, 2, 3, 7, 16, 19, 37, 67, 130]),
        rng.choice([1, 2, 3, 4, 5, 8, 8, 13, 16, 16, 16, 32, 64]),
        rng.random() < 0.5,
        rng.choice([0, 0, 0.05, 0.3]),
        groups,
        control_flow_probability,
        rng.choice(["threads", "threads", "blocks", "clusters", "grid"]) if rng.random() < 0.3 else None,
    )


def draw_operands(case):
    rng = np.random.default_rng(case.seed)
    dtypes = ["int32", *(case.dtypes[-(i % len(case.dtypes))] for i in rng.integers(1, 4, len(case.shapes) - 1))]
    shapes = [
        shape if axis is None else (case.batch_size, *shape)
        for shape, axis in zip(case.shapes, case.in_axes, strict=True)
    ]
    return [
        draw_random_array(rng, shape, dtype, case.edge_probability) for shape, dtype in zip(shapes, dtypes, strict=True)
    ]


class ProgramBuilder:
    """`statement_names` maps the path of each statement to the name of its operation."""

    def __init__(self, case):
        self.case, self.statement_names = case, {}

    def emit_program(self, *args):
        draw = self.create_draw("", args)
        results, unused = self.emit_statements(
            "", args, draw.randint(2, 3 if self.case.control_flow_probability > 0.5 else 10)
        )
        return [x for x in results if any(x is y for y in unused) or draw.bernoulli(0.2)] or [args[0]]

    def create_draw(self, path, arrays):
        return Draw(f"{self.case.seed} {path}", list(arrays), self.case.dtypes)

    def emit_statements(self, prefix, arrays, count):
        """Return the new arrays, and those among them that have no user."""
        results, used = [], []
        for path in (f"{prefix}{i}" for i in range(count)):
            if path in self.case.skipped:
                continue
            draw = self.create_draw(path, [*arrays, *(x for x in results if 0 < x.size <= _MAX_ELEMENTS)])
            depth = path.count(".") // 2
            if draw.bernoulli(self.case.control_flow_probability * [1, 0.7, 0.2, 0][depth]):
                name = self.statement_names[path] = draw.choice(
                    ["while_loop"] * 3 + ["switch"] * 3 + ["scan"] * 2 + ["vmap"]
                )
                results += getattr(self, f"emit_{name}")(
                    path, draw, [draw.array(rank=draw.choice([0, 0, 2])) for _ in range(draw.randint(1, 3))]
                )
            else:
                (group,) = draw.choices(self.case.groups, [GROUPS[group] for group in self.case.groups])
                name = self.statement_names[path] = draw.choice(
                    [name for name, x in OPERATIONS.items() if x.group == group]
                )
                results += OPERATIONS[name](draw)
            used += draw.used
        return results, [x for x in results if not any(x is y for y in used)]

    def emit_body(self, path, arrays, carry, x=()):
        """Return the next carry, and the last array that was computed."""
        arrays = [*arrays, *x, *carry]
        draw, carry_path = self.create_draw(path, arrays), f"{path}carry"
        # Two masks guard one array only if an inner branch or loop updates the outer one's carry in place.
        is_nested = draw.bernoulli(self.case.control_flow_probability - 0.15) and path.count(".") == 2
        if is_nested and carry_path not in self.case.skipped:
            name = self.statement_names[carry_path] = draw.choice(["switch", "switch", "while_loop"])
            return getattr(self, f"emit_{name}")(carry_path, draw, list(carry))[-len(carry) :], arrays[-1]
        results, unused = self.emit_statements(
            path, arrays, draw.randint(0, 2 if self.case.control_flow_probability > 0.5 else 4)
        )
        draw.arrays += [x for x in results if 0 < x.size <= _MAX_ELEMENTS]
        carry = [draw.array_like(x) for x in carry]
        for x in unused:
            if x.size and not any(x is y for y in draw.used) and draw.bernoulli(0.7):
                i = draw.randrange(len(carry))
                carry[i] = merged(carry[i], x)
        return carry, draw.arrays[-1]

    def emit_while_loop(self, path, draw, carry):
        limit, reads_carry = draw.integers_below(5) if draw.bernoulli(0.8) else 3, draw.bernoulli(0.3)

        def should_continue(state):
            return (state[0] < limit) & (
                self.create_draw(path, state[1]).integers_below(4) != 1 if reads_carry else True
            )

        step = lambda state: (state[0] + 1, self.emit_body(f"{path}.0.", draw.arrays, state[1], state[:1])[0])
        return jax.tree.leaves(lax.while_loop(should_continue, step, (np.int32(0), carry)))

    def emit_switch(self, path, draw, carry):
        count = draw.choice([2, 2, 3, 5])
        branch = lambda i, carry: self.emit_body(f"{path}.{i}.", draw.arrays, carry)[0]
        branches = [functools.partial(branch, i) for i in range(count)]
        return lax.switch(draw.indices(count, (), np.int32), branches, carry)

    def emit_scan(self, path, draw, carry):
        xs = draw.array(rank=1)[: draw.choice([0, 1, 2, 3, 5, 20, 20])]
        step = lambda carry, x: self.emit_body(f"{path}.0.", draw.arrays, carry, [x])
        return jax.tree.leaves(lax.scan(step, carry, xs, reverse=draw.bernoulli()))

    def emit_vmap(self, path, draw, carry):
        """Gives gathers, scatters and dots their batch dimensions."""
        rows = [jnp.atleast_1d(x)[:3] for x in carry]
        rows = [resize(x, (len(rows[0]), *x.shape[1:])) for x in rows]
        return jax.tree.leaves(jax.vmap(lambda *rows: self.emit_body(f"{path}.0.", draw.arrays, rows))(*rows))


def trace_case(case):
    """Return the jaxpr of one batch element, and the names of its statements."""
    builder = ProgramBuilder(case)
    types = [jax.ShapeDtypeStruct(shape, x.dtype) for shape, x in zip(case.shapes, draw_operands(case), strict=True)]
    return jax.make_jaxpr(builder.emit_program)(*types), builder.statement_names
