"""The building blocks of a loop body.

Each `draw_*` function records its operands and its cost in `spec`, and returns `apply(state, context)`, which keeps the
shape of `state`. The Lipschitz constant of each is at most about 1, and indices and predicates depend only on integers,
so rounding errors do not grow.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.generated_programs.specification import (
    MEMORY_NANOSECONDS,
    WIDTHS,
    draw_log_uniform,
    draw_weighted,
)

MAX_TABLE_SIZE = 2**22
MAX_BUFFER_SIZE = 2**20
# Each name has the function, its operation count, and nanoseconds per number.
ELEMENTWISE_FUNCTIONS = {
    "tanh": (jnp.tanh, 1, 0.7),
    "sigmoid": (jax.nn.sigmoid, 1, 0.9),
    "gaussian": (lambda x: jnp.exp(-x * x), 3, 0.8),
    "sin": (jnp.sin, 1, 4.0),
    "cos": (jnp.cos, 1, 4.0),
    "log1p": (lambda x: jnp.log1p(x * x), 2, 2.0),
    "erf": (lambda x: 0.8 * lax.erf(x), 2, 0.8),
    "sqrt": (lambda x: jnp.sqrt(1 + x * x), 3, 0.4),
    "rational": (lambda x: x / (1 + x * x), 3, 0.3),
    "clip": (lambda x: jnp.clip(x, -0.5, 0.5), 2, 0.2),
}


def _add_weights(spec, *shape):
    """Add a matrix, or a stack of matrices, with a spectral norm of about 1."""
    return spec.add_operand("parameter", *shape, scale=1 / sum(math.sqrt(width) for width in shape[-2:]))


def _add_dot_cost(spec, label, row_count, weight_size, dot_count=1, temporary_size=0):
    """Record `row_count` vector-matrix products with `weight_size` weights, which must also be loaded."""
    load_nanoseconds = 0.1 * weight_size
    is_shared = not spec.has_batched_weights
    element_nanoseconds = 0.035 * row_count * weight_size + spec.size + (0 if is_shared else load_nanoseconds + 30)
    spec.add_cost(label, dot_count + 1, element_nanoseconds, load_nanoseconds * is_shared, temporary_size)


def _draw_row_count(spec, row_size, max_size, is_batched):
    max_row_count = max_size // (row_size * (spec.batch_size if is_batched else 1))
    return draw_log_uniform(spec.generator, max(8, max_row_count // 100), max(8, max_row_count))


def _draw_index_function(spec):
    """Return a function of the context that gives a sequential index, or a random one for each batch element."""
    if spec.generator.random() < 0.4:
        return lambda context, bound: context.step % bound
    spec.uses_cursor = True
    return lambda context, bound: context.cursor % bound


def draw_elementwise(spec):
    label = spec.generator.choice(list(ELEMENTWISE_FUNCTIONS))
    function, operation_count, nanoseconds = ELEMENTWISE_FUNCTIONS[label]
    spec.add_cost(label, operation_count, nanoseconds * spec.size)
    return lambda state, context: function(state)


def draw_affine(spec):
    scale, bias = (spec.add_operand("parameter", *spec.shape[-1:], scale=0.5) for _ in range(2))
    spec.add_cost("affine", 2, MEMORY_NANOSECONDS * spec.size)
    return lambda state, context: state * context.operands[scale] + context.operands[bias]


def draw_input(spec):
    inputs = spec.add_operand("sequence", *spec.shape)
    spec.add_cost("input", 2, 2 * MEMORY_NANOSECONDS * spec.size)
    return lambda state, context: state + context.operands[inputs]


def draw_projected_input(spec):
    input_width, width = spec.generator.choice(WIDTHS), spec.shape[-1]
    inputs, weights = spec.add_operand("sequence", input_width), _add_weights(spec, input_width, width)
    _add_dot_cost(spec, f"input_dot{input_width}", 1, input_width * width)
    return lambda state, context: state + context.operands[inputs] @ context.operands[weights]


def draw_right_dot(spec):
    width = spec.shape[-1]
    weights, is_transposed = _add_weights(spec, width, width), spec.generator.random() < 0.25
    _add_dot_cost(spec, "x@W.T" if is_transposed else "x@W", spec.size // width, width * width)

    def apply(state, context):
        matrix = context.operands[weights]
        return jnp.tanh(state @ (matrix.T if is_transposed else matrix))

    return apply


def draw_left_dot(spec):
    width = spec.shape[0]
    weights = _add_weights(spec, width, width)
    _add_dot_cost(spec, "W@x", spec.size // width, width * width)
    return lambda state, context: context.operands[weights] @ state


def draw_mlp(spec):
    width, hidden_width = spec.shape[-1], spec.generator.choice(WIDTHS)
    first, second = _add_weights(spec, width, hidden_width), _add_weights(spec, hidden_width, width)
    row_count = spec.size // width
    _add_dot_cost(spec, f"mlp{hidden_width}", row_count, 2 * width * hidden_width, 2, row_count * hidden_width)
    spec.element_nanoseconds += row_count * hidden_width
    return lambda state, context: jnp.tanh(state @ context.operands[first]) @ context.operands[second]


def draw_batched_dot(spec):
    row_count, width = spec.shape
    weights = _add_weights(spec, row_count, width, width)
    _add_dot_cost(spec, "batched_dot", 1, row_count * width * width)
    return lambda state, context: jnp.einsum("ij,ijk->ik", state, context.operands[weights])


def draw_gram_dot(spec):
    spec.add_cost("gram", 5, (0.07 * spec.shape[0] + 2) * spec.size + 60, temporary_size=spec.shape[0] ** 2)

    def apply(state, context):
        features = jnp.tanh(state) * (0.5 / math.sqrt(spec.size))
        return state - (features @ features.T) @ state

    return apply


def draw_outer_update(spec):
    inputs = spec.add_operand("sequence", spec.shape[0], scale=spec.shape[0] ** -0.5)
    spec.add_cost("outer", 4, 0.6 * spec.size + 30)

    def apply(state, context):
        x = context.operands[inputs]
        return state - jnp.outer(x, jnp.tanh(x @ state))

    return apply


def draw_pairwise(spec):
    spec.add_cost("pairwise", 4, spec.size**2, temporary_size=spec.size**2)
    return lambda state, context: state - 0.5 * jnp.tanh(state[:, None] - state).mean(1)


def draw_transpose(spec):
    spec.add_cost("transpose", 2, 0.7 * spec.size)
    return lambda state, context: state.T.reshape(spec.shape)


def draw_reduction(spec):
    axis = spec.generator.choice([None, *range(len(spec.shape))])
    label = spec.generator.choice(["center", "max", "normalize", "softmax", "cumsum"])
    spec.add_cost(label, 3, spec.size * {"softmax": 2.0, "cumsum": 4.0}.get(label, 0.7))

    def apply(state, context):
        if label == "center":
            return state - 0.5 * state.mean(axis, keepdims=True)
        if label == "max":
            return 0.5 * (state - state.max(axis, keepdims=True))
        if label == "normalize":
            return state * lax.rsqrt(1 + (state * state).mean(axis, keepdims=True))
        if label == "softmax":
            return 0.5 * state + jax.nn.softmax(state, axis)
        return jnp.cumsum(state * (1 / spec.shape[axis or 0]), axis or 0)

    return apply


def draw_stencil(spec):
    is_periodic, rank = spec.generator.random() < 0.5, len(spec.shape)
    spec.add_cost("roll_stencil" if is_periodic else "pad_stencil", 4 * rank, 0.6 * rank * spec.size)

    def shift(state, offset, axis):
        if is_periodic:
            return jnp.roll(state, offset, axis)
        padding = [(offset, -offset, 0) if k == axis else (0, 0, 0) for k in range(rank)]
        return lax.pad(state, jnp.zeros((), state.dtype), padding)

    def apply(state, context):
        neighbors = [shift(state, offset, axis) for axis in range(rank) for offset in (-1, 1)]
        return sum(neighbors, state) * (1 / (2 * rank + 1))

    return apply


def draw_gather(spec):
    """Gather one number for each element of the state, or one row for each of its rows."""
    index_rank = spec.generator.randint(0, len(spec.shape))
    index_shape, row_shape = spec.shape[:index_rank], spec.shape[index_rank:]
    row_count = _draw_row_count(spec, math.prod(row_shape), MAX_TABLE_SIZE, spec.has_batched_weights)
    table = spec.add_operand("table", row_count, *row_shape)
    offsets, get_index = spec.add_operand("indices", *index_shape, scale=row_count), _draw_index_function(spec)
    spec.add_cost(f"gather{row_count}", 4, 4 * math.prod(index_shape) + 2 * MEMORY_NANOSECONDS * spec.size)

    def apply(state, context):
        indices = (context.operands[offsets] + get_index(context, row_count)) % row_count
        return state + context.operands[table][indices]

    return apply


def draw_dynamic_slice(spec):
    width = spec.shape[-1] if spec.shape else 1
    start_count = width * _draw_row_count(spec, spec.size, MAX_TABLE_SIZE, spec.has_batched_weights)
    table, get_index = spec.add_operand("table", *spec.shape[:-1], start_count + width), _draw_index_function(spec)
    spec.add_cost(f"slice{start_count}", 3, 4 + 2 * MEMORY_NANOSECONDS * spec.size)

    def apply(state, context):
        window = lax.dynamic_slice_in_dim(context.operands[table], get_index(context, start_count), width, -1)
        return state + window.reshape(spec.shape)

    return apply


def draw_buffer_update(spec):
    """Write the state to one row of a carried buffer, and read another row."""
    row_count = _draw_row_count(spec, spec.size, MAX_BUFFER_SIZE, is_batched=True)
    buffer, get_index = spec.add_operand("buffer", row_count, *spec.shape), _draw_index_function(spec)
    spec.add_cost(f"update{row_count}", 5, 10 + 4 * MEMORY_NANOSECONDS * spec.size)

    def apply(state, context):
        index = get_index(context, row_count)
        rows = context.operands[buffer] = context.operands[buffer].at[index].set(state)
        return 0.7 * state + 0.3 * rows[(index + 3) % row_count]

    return apply


def draw_scatter_add(spec):
    bin_count = _draw_row_count(spec, 1, MAX_BUFFER_SIZE, is_batched=True)
    buffer, offsets = spec.add_operand("buffer", bin_count), spec.add_operand("indices", *spec.shape, scale=bin_count)
    get_index = _draw_index_function(spec)
    spec.add_cost(f"scatter{bin_count}", 4, 4 * spec.size)

    def apply(state, context):
        indices = (context.operands[offsets] + get_index(context, bin_count)) % bin_count
        context.operands[buffer] = context.operands[buffer].at[indices].add(state)
        return state

    return apply


def draw_noise(spec):
    sample = spec.generator.choice([jax.random.normal, jax.random.uniform])
    stream = len(spec.labels)
    spec.add_cost(sample.__name__, 8, 20 + 6 * spec.size, fixed_nanoseconds=1500)

    def apply(state, context):
        key = jax.random.fold_in(context.key, 16 * context.step + stream)
        return state + 0.3 * sample(key, spec.shape).astype(state.dtype)

    return apply


def draw_cond(spec):
    get_index, period = _draw_index_function(spec), spec.generator.choice([2, 3, 10])
    weights = _get_local_weights(spec)
    # With a batched predicate, lax would broadcast the weights of a dot along the batch axis.
    if spec.batching == "unbatched":
        weights |= _get_dot_weights(spec)
    spec.add_cost("cond", 2, MEMORY_NANOSECONDS * spec.size)
    on_true, on_false = draw_weighted(spec.generator, weights)(spec), draw_elementwise(spec)
    spec.labels[-3:] = ["{}({}|{})".format(*spec.labels[-3:])]

    def apply(state, context):
        predicate = get_index(context, period) == 0
        return context.flow.cond(predicate, lambda x: on_true(x, context), lambda x: on_false(x, context), state)

    return apply


def _get_local_weights(spec):
    rank = len(spec.shape)
    return {draw_elementwise: 5, draw_reduction: 2 * (rank > 0), draw_stencil: 2 * (rank > 0)}


def _get_dot_weights(spec):
    if not spec.shape or max(spec.shape) > max(WIDTHS):
        return {}
    weights = {draw_right_dot: 4, draw_left_dot: 3.5, draw_mlp: 2, draw_projected_input: 1.5}
    if len(spec.shape) == 1:
        return weights | {draw_pairwise: 0.7}
    return weights | {draw_batched_dot: 1.5, draw_gram_dot: 1.5, draw_outer_update: 3, draw_transpose: 2.5}


def draw_body(spec):
    """Return the operations of one step, in order."""
    weights = _get_local_weights(spec) | _get_dot_weights(spec)
    weights |= {draw_affine: 1.5, draw_input: 2, draw_gather: 2, draw_dynamic_slice: 1.5, draw_noise: 1, draw_cond: 1.2}
    if spec.loop != "map" and not spec.is_differentiated:
        # A float16 sum of many terms would depend on their order.
        weights |= {draw_buffer_update: 2.5, draw_scatter_add: 1.5 * (spec.dtype == "float32")}
    operation_count = spec.generator.choice([1, 2, 2, 3, 3, 4, 5, 6])
    return [draw_weighted(spec.generator, weights)(spec) for _ in range(operation_count)]
