"""A random case for each seed.

Most have realistic sizes and the default configuration. The others are tiny and have lower cost thresholds, so that
combinations of passes and strategies, and edge cases such as empty batches and zero steps, occur far more often.
"""

import dataclasses
import math
import random

from tests.differential.operations import OPERATIONS, get_operations, uses_feature
from tests.differential.programs import (
    DERIVATIVES,
    DYNAMIC_LOOPS,
    FLOAT_KINDS,
    Apply,
    Block,
    Case,
    Layer,
    estimate_executed_statements,
    get_input_names,
    iterate_statements,
)
from tests.differential.tuning import KNOBS
from tests.fuzz import drawing
from tests.fuzz import operations as exact

TINY_PROBABILITY = 0.25
# At this interval of seeds, a program must use the next of `OPERATIONS`, so that a campaign covers all of them.
REQUIRED_OPERATION_INTERVAL = 3
# The maximum number of statements that Python executes. Each derivative counts as a factor of 3.
MAX_TINY_STATEMENTS, MAX_PYTHON_STATEMENTS = 400, 4000
# The maximum number of array elements processed, over all statements and batch elements.
MAX_PROCESSED_ELEMENTS = 6e7
_REGISTER_COUNTS = {"s": 2, "v": 3, "m": 3, "b": 1, "h": 1, "i": 2, "k": 2, "w": 1, "z": 2}
_FAMILY_WEIGHTS = {"dots": 3, "sums": 3, "updates": 4, "reads": 2, "linalg": 2, "search": 1, "keys": 1.5, "integer": 2}
_FAMILY_WEIGHTS |= {"custom": 1, "guarded": 2, "control_flow": 0.7, "effects": 2}
_FAMILY_WEIGHTS |= {"exact": 8, "routines": 1.5, "smooth": 2, "mixed": 2, "cross_batch": 0.7}
_BLOCK_WEIGHTS = {"scan": 7, "fori_loop": 2, "map": 1.5, "while_loop": 4, "dynamic_fori": 1.5, "scan_while": 1.5}
_BLOCK_WEIGHTS |= {"cond": 3, "switch": 2.5, "jit": 0.5, "checkpoint": 0.5}
_STACK_WEIGHTS = {
    **{"": 9, "vmap": 10, "grad": 5, "jvp": 1.5, "linearize": 0.5, "vmap vmap": 2, "grad vmap": 2, "vmap grad": 2.5},
    **{"vmap jvp": 0.7, "jvp vmap": 0.7, "grad jvp": 0.5, "grad grad": 0.3, "jvp grad": 0.3, "vmap linearize": 0.3},
    **{"vmap grad vmap": 0.3, "vmap vmap grad": 0.3, "grad vmap grad": 0.15, "vmap grad jvp": 0.15},
}
# Templates for passes that random programs rarely trigger: the layers, the outermost block and the operation families.
_TARGETED_TEMPLATES = (
    ("grad", "scan", "reads"),
    ("grad", "while_loop", "reads"),
    ("grad", "scan", "plain"),
    ("grad", "scan", "mixed"),
    ("", "scan", "keys"),
    ("", "scan", "dots sums"),
    ("grad", "scan", "dots"),
    ("", "scan", "search"),
    ("vmap", "while_loop", "updates"),
    ("vmap", "while_loop", "guarded"),
    ("vmap", "while_loop", "cross_batch dots"),
    ("vmap", "switch", "updates"),
    ("vmap", "cond", "effects"),
    ("vmap grad", "switch", "guarded"),
    ("grad vmap", "cond", "guarded"),
    ("grad jvp", "while_loop", "custom"),
    ("grad grad", "scan", "custom"),
)
EXTRA_DTYPES = (*(name for names in drawing.DTYPES.values() for name in names), "float8_e4m3fn", "int4")


def _draw_weighted(rng, weights):
    return rng.choices(list(weights), list(weights.values()))[0]


def _draw_log_uniform(rng, low, high):
    """Draw an integer whose logarithm is uniformly distributed."""
    return round(low * (high / low) ** rng.random())


def _draw_subset(rng, items, probability):
    return tuple(item for item in items if rng.random() < probability)


def _get_written_registers(body):
    names = (name for s in body for name in ([s.result] if isinstance(s, Apply) else [*s.carry, *s.ys]))
    return list(dict.fromkeys(names))


def _get_allowed_features(case):
    """Return the features that `case` allows. JAX rejects the others, or their results depend on rounding."""
    is_half, is_real = case.dtype in ("bfloat16", "float16"), not case.dtype.startswith("complex")
    is_differentiated = case.has_layer(*DERIVATIVES)
    first_derivative = next((layer.kind for layer in case.layers if layer.kind in DERIVATIVES), None)
    allowed = {
        "real": is_real,
        "half": is_half,
        "exact": is_real and not is_half,
        "nonempty": case.width > 0,
        "small": 0 < case.width < 5,
        "lapack": case.width > 0 and not is_half,
        "extra_nonempty": math.prod(case.extra_type[1]) > 0,
        "kernel_type": case.extra_type[0] not in EXTRA_DTYPES[-2:],
        "extra_not_half": case.extra_type[0] not in drawing.DTYPES["h"],
        "x64": case.x64,
        "x32": not case.x64,
        "cross_batch": case.batch_size > 1 and not case.tuning,
        "threefry": case.keys == "threefry2x32",
        "unmapped": not case.has_layer("vmap"),
        "values": not is_differentiated,
        "reverse": first_derivative in (None, "grad"),
        "callbacks": not case.has_layer("devices") and not (is_differentiated and case.has_layer("checkpoint")),
        "io": not case.has_layer("checkpoint") and not is_differentiated,
        "refs": not case.has_layer("checkpoint"),
    }
    return {"inline", "flow", "seed", *(name for name, flag in allowed.items() if flag)}


@dataclasses.dataclass
class _BodyGenerator:
    rng: random.Random
    case: Case
    families: list[str]
    # Whether lax's own transformation rules are applied to the program.
    is_plain_lax: bool
    is_tiny: bool
    required_operation: str | None

    def draw_register(self, kind, recent=()):
        if kind == "g":
            return kind
        recent_names = [name for name in recent if name[0] == kind]
        if recent_names and self.rng.random() < 0.7:
            return recent_names[-1]
        return f"{kind}{self.rng.randrange(_REGISTER_COUNTS[kind])}"

    def draw_apply(self, recent):
        features, family = _get_allowed_features(self.case), self.rng.choice(self.families)
        family = "reads" if family == "updates" and self.rng.random() < 0.3 else family
        family = f"exact {_draw_weighted(self.rng, exact.GROUPS)}" if family == "exact" else family
        candidates = [
            name for name, op in OPERATIONS.items() if op.family == family and op.required_features <= features
        ]
        name = (
            self.required_operation
            if self.required_operation and self.rng.random() < 0.3
            else self.rng.choice(candidates or ["mix"])
        )
        kinds, result = OPERATIONS[name].signature.split(">")
        args = tuple(
            self.draw_register(kind, () if i == 0 and result == "=" else recent) for i, kind in enumerate(kinds)
        )
        seed = self.rng.randrange(1000) if "seed" in OPERATIONS[name].required_features else 0
        return Apply(name, args[0] if result == "=" else self.draw_register(result), args, seed)

    def draw_body(self, depth, size, recent):
        body = []
        for _ in range(size):
            is_nested = depth < 3 and self.rng.random() < 0.13 / depth
            recent_names = [*recent, *_get_written_registers(body)]
            body.append(self.draw_block(depth + 1) if is_nested else self.draw_apply(recent_names))
        return tuple(body)

    def draw_options(self, kind):
        batch_sensitive_families = {"effects", "custom", "cross_batch", "routines"} & {*self.families}
        allows_batch_size = not batch_sensitive_families and self.case.keys == "threefry2x32"
        full_unroll = self.is_tiny or 4
        loops = {"checkpoints": (0.12, *((1, 2, 3) if self.is_tiny else (5, 20))), "progress": (0.04, True)}
        choices = {
            "scan": {
                "reverse": (0.4, True),
                "unroll": (0.1, 2, 3, full_unroll),
                "in_axes": (0.1, -1),
                "out_axes": (0.1, -1),
            }
            | loops,
            "map": {"batch_size": (0.5 * allows_batch_size, 1, 2, 3), "progress": (0.04, True)},
            "fori_loop": {"step": (0.3, 2, -1, -3), "unroll": (0.1, 2, full_unroll)} | loops,
            "dynamic_fori": {"step": (0.3, 2, -1, -3)} | loops,
            "while_loop": {"max_steps": (0.25, 0, 1, 3, 50), "unroll": (0.2, 2, 3)} | loops,
            "scan_while": loops,
        }.get(kind, {})
        return tuple((name, self.rng.choice(values)) for name, (p, *values) in choices.items() if self.rng.random() < p)

    def draw_length(self, depth):
        if self.is_tiny or (depth > 1 and self.rng.random() < 0.7):
            return self.rng.choice([0, 1, 2, 2, 3, 3, 4, 4, 5, 5, 5, 7, 7])
        return _draw_log_uniform(self.rng, 8, 3000 if depth == 1 else 50)

    def draw_block(self, depth, kind=None):
        rng, excluded_kinds = self.rng, DYNAMIC_LOOPS if self.is_plain_lax and self.case.has_layer(*DERIVATIVES) else ()
        excluded_kinds += ("checkpoint",) * ("effects" in self.families) + ("jit", "checkpoint") * (depth == 1)
        if kind is None or kind in excluded_kinds:
            kind = _draw_weighted(
                rng, {kind: weight for kind, weight in _BLOCK_WEIGHTS.items() if kind not in excluded_kinds}
            )
        count = {"cond": 2, "switch": rng.choice([1, 2, 3, 3, 4])}.get(kind, 1)
        has_xs, is_loop = kind in ("scan", "map", "scan_while"), kind not in ("cond", "switch", "jit", "checkpoint")
        counter = self.draw_register("i") if is_loop and rng.random() < 0.5 else None
        size = lambda: rng.randint(0, 3) if count > 1 else rng.randint(1, 7 - 2 * min(depth - 1, 2))
        bodies = tuple(self.draw_body(depth, size(), [counter] if counter else []) for _ in range(count))
        all_statements = [s for body in bodies for s in body]
        read = [name for name in get_input_names(all_statements) if name != "element_index" and not name.endswith("*")]
        written = _get_written_registers(all_statements)
        xs = _draw_subset(rng, read, 0.3) if has_xs else ()
        carry = [name for name in written if name not in xs and rng.random() < (0.9 if name in read else 0.5)]
        carry = [] if kind == "map" else written if not has_xs and len(carry) < 2 else carry
        carry += [name for name in _draw_subset(rng, read, 0.08) if name not in carry]
        ys = [name for name in written if rng.random() < (0.25 if name in carry else 0.8)] + list(
            _draw_subset(rng, read, 0.05)
        )
        return Block(
            kind,
            bodies,
            tuple(rng.sample(carry, len(carry))),
            xs,
            tuple(ys) if has_xs else (),
            self.draw_length(depth) if is_loop else 2,
            self.draw_register("i"),
            counter,
            rng.choice(["tuple", "dict", "nested"]),
            kind == "while_loop" and rng.random() < 0.5,
            self.draw_options(kind),
        )


def _draw_layers(rng, stack, is_tiny):
    """Return the layers, without their inputs, and whether the program is written in lax."""
    kinds, is_written_in_lax = stack.split(), rng.random() < 0.35
    for kind, probability in (("checkpoint", 0.15), ("jit", 0.15), ("optimize", 0.04)):
        if rng.random() < probability:
            kinds.insert(rng.randint(0, len(kinds)), kind)
    if is_written_in_lax:
        kinds.insert(rng.choice([0, 0, len(kinds)]), "optimize")
    if rng.random() < (0.75 if is_tiny and not set(kinds) & set(DERIVATIVES) else 0.9):
        kinds.append("devices" if rng.random() < 0.05 else "jit")
    sizes = [0, 1, 2, 2, 2, 3, 3, 3, 3] if kinds.count("vmap") > 1 else [0, 1, 2, 3, 3, 4, 5, 5, 5, 7, 7, 8, 13]
    size = lambda: rng.choice(sizes) if is_tiny else _draw_log_uniform(rng, 1, 10_000 ** (1 / kinds.count("vmap")))
    vmap = lambda: Layer("vmap", size=size(), last_axis=rng.random() < 0.2)
    derivative = lambda kind: Layer(kind, keeps_values=rng.random() < 0.5)
    return [
        vmap() if k == "vmap" else derivative(k) if k in DERIVATIVES else Layer(k) for k in kinds
    ], is_written_in_lax


def _draw_layer_inputs(rng, layer, body, outputs):
    names = [name for name in get_input_names(body, outputs) if name != "element_index"]
    if layer.kind == "vmap":
        controls = {s.control for s in iterate_statements(body) if isinstance(s, Block)}
        return layer.replace(names=tuple(n for n in names if rng.random() < (0.85 if n in controls else 0.55)))
    floats = [name for name in names if name[0] in FLOAT_KINDS]
    return layer.replace(names=_draw_subset(rng, floats, 0.7) or tuple(floats)) if layer.kind in DERIVATIVES else layer


def _draw_settings(rng, stack, is_tiny):
    layers, is_written_in_lax = _draw_layers(rng, stack, is_tiny)
    dtype = _draw_weighted(
        rng, {"float32": 80, "float64": 8, "bfloat16": 3, "float16": 2, "complex64": 3, "complex128": 1}
    )
    other_dtype_name, extra_type = (
        _draw_weighted(rng, {"bfloat16": 6, "float16": 3, "float32": 1, "float64": 0.5}),
        rng.choice(EXTRA_DTYPES),
    )
    needs_x64 = lambda name: name.endswith("128") or (name.endswith("64") and name != "complex64")
    extra_type = "int32" if needs_x64(extra_type) and not needs_x64(dtype) and rng.random() < 0.6 else extra_type
    case = Case((), (), tuple(layers), is_written_in_lax, dtype=dtype, other_dtype=other_dtype_name)
    if is_tiny:
        knob_probability, shapes = rng.choice([0.5, 0.8, 0.8, 0.9]), [(), (0,), (5,), (2, 0, 3), (1, 3)]
        tuning = tuple(
            (name, rng.choice(values)) for name, (values, _) in KNOBS.items() if rng.random() < knob_probability
        )
        case = case.replace(width=_draw_weighted(rng, {3: 100, 0: 2, 1: 2, 2: 2}), tuning=tuning)
    else:
        shapes = [(), (7,), (100,), (4, 4), (9, 33), (64, 64), (3, 5, 17)]
        width = rng.choice([2, 3, 4, 4, 8, 16, 17, 32, 50, 64, 128, 256])
        case = case.replace(width=width, row_count=rng.choice([9, 30, 100, 1000]))
    return case.replace(
        x64=any(map(needs_x64, (dtype, other_dtype_name, extra_type))),
        extra_type=(extra_type, rng.choice(shapes)),
        keys="rbg" if rng.random() < 0.08 and not case.has_layer("vmap") else "threefry2x32",
        partitionable=rng.random() < 0.97,
        special_values=rng.random() < 0.3 and not case.has_layer(*DERIVATIVES) and not dtype.startswith("complex"),
        data_seed=rng.randrange(1000),
    )


def estimate_python_statements(case):
    """Estimate the number of statements that Python executes for one batch element."""
    return estimate_executed_statements(case.body) * 3 ** sum(layer.kind in DERIVATIVES for layer in case.layers)


def needs_python(case):
    """Return whether `case` has effects, which lax's vmap also runs for inactive batch elements."""
    return any(
        operation.family == "effects" or "callbacks" in operation.required_features
        for operation in get_operations(case)
    )


def _is_within_budget(case, is_tiny):
    steps = estimate_python_statements(case) * max(case.batch_size, 1)
    if needs_python(case) and uses_feature(case, "cross_batch"):
        return False
    if is_tiny:
        return steps <= MAX_TINY_STATEMENTS or estimate_executed_statements(case.body) <= 9
    names = {name.rstrip("*") for name in get_input_names(case.body, case.outputs)} | set(
        _get_written_registers(iterate_statements(case.body))
    )
    max_size = max(math.prod(case.shape_of(name)) for name in names)
    families = {operation.family.split()[0] for operation in get_operations(case)}
    statement_cost = 10 + max_size * (1 + case.width / 16 if families & {"dots", "sums", "linalg"} else 1)
    statement_cost = (
        statement_cost * 10 + 500 if families & {"routines", "exact", "linalg", "search"} else statement_cost
    )
    return steps * statement_cost <= MAX_PROCESSED_ELEMENTS and (
        steps <= MAX_PYTHON_STATEMENTS or not needs_python(case)
    )


def _try_draw_body(rng, case, outermost, target_families, is_tiny, required_operation):
    """Return `case` with a random body, or None if that is too large, lacks `required_operation` or has no outputs."""
    is_plain_lax = case.written_in_lax and case.layers[0].kind != "optimize"
    weights = {name: w for name, w in _FAMILY_WEIGHTS.items() if not (is_plain_lax and name in ("effects", "routines"))}
    if required_operation:
        target_families = OPERATIONS[required_operation].family.split()[0]
        if target_families not in {"plain", *weights} or not OPERATIONS[
            required_operation
        ].required_features <= _get_allowed_features(case):
            return None
    others = [_draw_weighted(rng, weights) for _ in range(1 if target_families else rng.randint(1, 3))]
    families = ["plain", *others, *(name for name in 3 * target_families.split() if name in weights)]
    generator = _BodyGenerator(rng, case, families, is_plain_lax, is_tiny, required_operation)
    draw_surrounding_statements = lambda: generator.draw_body(1, rng.random() < 0.2, [])
    body = (*draw_surrounding_statements(), generator.draw_block(1, outermost), *draw_surrounding_statements())
    ys = [f"ys_{name}" for s in body for name in getattr(s, "ys", ())]
    case = case.replace(body=body, outputs=_draw_subset(rng, dict.fromkeys([*_get_written_registers(body), *ys]), 0.8))
    has_floats = any(name.removeprefix("ys_")[0] in FLOAT_KINDS for name in case.outputs)
    is_short = len(list(iterate_statements(body))) <= rng.choice([5, 6, 7, 8, 20])
    has_outputs = case.outputs and (has_floats or not case.has_layer(*DERIVATIVES))
    has_required_operation = not required_operation or any(
        getattr(s, "operation", None) == required_operation for s in iterate_statements(body)
    )
    return case if has_outputs and is_short and has_required_operation and _is_within_budget(case, is_tiny) else None


def generate(seed):
    rng = random.Random(seed)
    required_operation = (
        None
        if seed % REQUIRED_OPERATION_INTERVAL
        else list(OPERATIONS)[seed // REQUIRED_OPERATION_INTERVAL % len(OPERATIONS)]
    )
    stack, outermost, target_families = (
        rng.choice(_TARGETED_TEMPLATES) if rng.random() < 0.3 else (_draw_weighted(rng, _STACK_WEIGHTS), None, "")
    )
    is_tiny, case = rng.random() < TINY_PROBABILITY, None
    while case is None:
        if required_operation:  # the operation may be incompatible with the previous choice
            stack, is_tiny = _draw_weighted(rng, _STACK_WEIGHTS), rng.random() < TINY_PROBABILITY
        settings = _draw_settings(rng, stack, is_tiny)
        attempts = (
            _try_draw_body(rng, settings, outermost, target_families, is_tiny, required_operation) for _ in range(6)
        )
        case = next(filter(None, attempts), None)
    return case.replace(
        layers=tuple(_draw_layer_inputs(rng, layer, case.body, case.outputs) for layer in case.layers),
        # A kernel replaces the whole loop, so some cases disable kernels to cover the other passes and strategies.
        disabled=("kernels",) * (rng.random() < (0.7 if is_tiny else 0.25)),
        installed=rng.random() < (0.55 if case.written_in_lax else 0.05),
    )
