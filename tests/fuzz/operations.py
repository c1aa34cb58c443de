"""Operations on arrays of any shape and type, whose results do not depend on rounding.

So any correct compiler gives the same bits, however long the program. Multiplications and sums of floats get small
integers, and the results of other functions are rounded to integers.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random
from jax.ad_checkpoint import checkpoint_name

from tests.fuzz.drawing import ALL, FLOATS, INTEGERS, NUMBERS, REALS, cast, get_dtype_family, resize


@dataclasses.dataclass(frozen=True)
class Operation:
    """`f(draw, x)` takes an array of one of `families` with at least `rank` axes, and draws whatever else it needs."""

    f: Callable
    group: str
    families: str
    rank: int

    def __call__(self, draw):
        return jax.tree.leaves(self.f(draw, draw.array(self.families, self.rank)))


OPERATIONS: dict[str, Operation] = {}


def register(group, name, f, families=ALL, rank=0):
    OPERATIONS[name] = Operation(f, group, families, rank)


def register_operation(group, families=ALL, rank=0):
    return lambda f: register(group, f.__name__, f, families, rank) or f


def register_lax_functions(group, names, call, families, rank=0):
    """Register `call(f, draw, x)` for each function `f` in `names` that this version of lax has."""
    for name in names.split():
        if hasattr(lax, name):
            register(group, name, functools.partial(call, getattr(lax, name)), families, rank)


def to_small_integers(x):
    """Map floats to integer values from -3 to 4."""
    if x.dtype.kind == "c":
        return lax.complex(to_small_integers(x.real), to_small_integers(x.imag))
    return ((x.astype(np.int32) & 7) - 3).astype(x.dtype) if get_dtype_family(x.dtype) in FLOATS else x


def to_unit_interval(x):
    """Map `x` to a real float in (0, 1). The factor keeps simple functions of it away from ties in `quantize`."""
    x = x.real.astype(np.float32) if x.dtype.kind in "biu" else x.real
    return (to_small_integers(x) + 4) * (29 / 256)


def quantize(x):
    if x.dtype.kind == "c":
        return lax.complex(quantize(x.real), quantize(x.imag))
    if get_dtype_family(x.dtype) not in FLOATS:
        return x
    return jnp.round(jnp.clip(x.astype(jnp.promote_types(x.dtype, np.float32)), -9, 9) * 2.7183).astype(x.dtype)


def canonicalize_bits(x):
    """Replace NaNs and zeros, whose bit patterns are implementation-defined."""
    return jnp.where((x != x) | (x == 0), 1, x) if get_dtype_family(x.dtype) in FLOATS else x


def to_exact_summands(x, term_count):
    """A 16-bit float cannot hold a long sum exactly."""
    return to_small_integers(x.astype(np.float32) if get_dtype_family(x.dtype) == "h" and term_count > 16 else x)


def merged(x, other):
    """Return an array with the type of `x` that depends on both operands."""
    other = cast(resize(other, x.shape), x.dtype)
    return x ^ other if get_dtype_family(x.dtype) in "biu" else to_small_integers(x) - to_small_integers(other)


_apply_unary = lambda f, draw, x: f(x)
_apply_binary = lambda f, draw, x: f(x, draw.array_like(x))


def _create_exact_caller(operand_count):
    def call(f, draw, x):
        return f(to_small_integers(x), *(to_small_integers(draw.array_like(x)) for _ in range(operand_count - 1)))

    return call


register_lax_functions("arithmetic", "add sub", _apply_binary, NUMBERS)
register_lax_functions("arithmetic", "mul", _create_exact_caller(2), NUMBERS)
register_lax_functions("arithmetic", "fma fmuladd", _create_exact_caller(3), "f")
register_lax_functions("arithmetic", "square one_minus_square", _create_exact_caller(1), FLOATS)
register_lax_functions("arithmetic", "neg", _apply_unary, NUMBERS)
register_lax_functions("arithmetic", "abs", _apply_unary, "ifh")
register_lax_functions("arithmetic", "sign", _apply_unary, REALS)
register_lax_functions("arithmetic", "floor ceil round is_finite", _apply_unary, FLOATS)
register_lax_functions("arithmetic", "real imag conj", _apply_unary, "c")
register_lax_functions("arithmetic", "complex", _apply_binary, "f")
register_lax_functions("arithmetic", "eq ne", _apply_binary, ALL)
register_lax_functions("arithmetic", "max min lt le gt ge", _apply_binary, "b" + REALS)
register_lax_functions(
    "arithmetic",
    "clamp",
    lambda f, draw, x: f(draw.array_of(draw.choice([(), x.shape]), x.dtype), x, draw.array_like(x)),
    REALS,
)
# XLA simplifies x / x to 1, even at 0.
register_lax_functions("bits", "div rem", lambda f, draw, x: f(x, draw.array_like(x) - 1), INTEGERS)
register_lax_functions("bits", "mulhi shift_left shift_right_logical shift_right_arithmetic", _apply_binary, INTEGERS)
register_lax_functions("bits", "bitwise_and bitwise_or bitwise_xor", _apply_binary, "biu")
register_lax_functions("bits", "bitwise_not", _apply_unary, "biu")
register_lax_functions("bits", "clz population_count", _apply_unary, INTEGERS)
register("arithmetic", "round to even", lambda draw, x: jnp.round(x), FLOATS)
register(
    "arithmetic",
    "quotient",
    lambda draw, x: to_small_integers(x) / 2 ** draw.randint(0, 2) + 3 / jnp.where(x > 0, 2, -4),
    FLOATS,
)
register("arithmetic", "remainder", lambda draw, x: lax.rem(x, to_small_integers(draw.array_like(x))), "f")
register("arithmetic", "integer_pow", lambda draw, x: to_small_integers(x) ** draw.randint(0, 3), REALS)
register(
    "arithmetic", "power of integers", lambda draw, x: x ** draw.integers_below(9, x.shape).astype(x.dtype), INTEGERS
)
register(
    "arithmetic",
    "nextafter",
    lambda draw, x: lax.nextafter(to_unit_interval(x), draw.array_like(x)) < to_unit_interval(x),
    "f",
)
register(
    "arithmetic",
    "select",
    lambda draw, x: lax.select(draw.array_of(draw.choice([(), x.shape]), bool), x, draw.array_like(x)),
)
register(
    "arithmetic",
    "select_n",
    lambda draw, x: lax.select_n(draw.integers_below(3, x.shape), x, draw.array_like(x), draw.array_like(x)),
)
register(
    "arithmetic",
    "polynomial",
    lambda draw, x: jnp.polyval(to_small_integers(draw.array_of((3,), x.dtype)), to_small_integers(x)),
    "if",
)
register("bits", "convert", lambda draw, x: cast(x, draw.dtype(draw.choice(ALL))))
register(
    "bits", "reduce_precision", lambda draw, x: lax.reduce_precision(x, draw.randint(2, 8), draw.randint(1, 9)), FLOATS
)


@register_operation("bits", REALS)
def bitcast(draw, x):
    dtype = draw.dtype(INTEGERS)
    if dtype.itemsize > x.dtype.itemsize:
        x = resize(x, (*x.shape[:-1], dtype.itemsize // x.dtype.itemsize))
    return lax.bitcast_convert_type(canonicalize_bits(x), dtype)


def _apply_math_function(f, draw, x, count=1, shift=0):
    to_domain = lambda x: (
        lax.complex(to_unit_interval(x), -to_unit_interval(x.imag)) if x.dtype.kind == "c" else to_unit_interval(x)
    )
    return quantize(f(to_domain(x) + shift, *(to_domain(draw.array_like(x)) for _ in range(count - 1))))


register_lax_functions("functions", "sqrt rsqrt exp expm1 log log1p sin cos tan tanh", _apply_math_function, "fhc")
register_lax_functions(
    "functions", "logistic exp2 log2 sinh cosh asin acos atan asinh atanh", _apply_math_function, "fc"
)
register_lax_functions(
    "functions", "cbrt erf erfc erf_inv lgamma digamma bessel_i0e bessel_i1e", _apply_math_function, "f"
)
register_lax_functions("functions", "sinpi cospi tanpi asinpi acospi atanpi exp2m1 log2p1", _apply_math_function, "f")
register_lax_functions("functions", "acosh", functools.partial(_apply_math_function, shift=1), "f")
register_lax_functions("functions", "pow", functools.partial(_apply_math_function, count=2), "fc")
register_lax_functions(
    "functions", "atan2 atan2pi igamma igammac igamma_grad_a", functools.partial(_apply_math_function, count=2), "f"
)
register_lax_functions("functions", "zeta", functools.partial(_apply_math_function, count=2, shift=2), "f")
register_lax_functions("functions", "betainc", functools.partial(_apply_math_function, count=3), "f")
register(
    "functions", "polygamma", functools.partial(_apply_math_function, lambda x: lax.polygamma(x.dtype.type(1), x)), "f"
)
register("functions", "quotient of fractions", functools.partial(_apply_math_function, lax.div, count=2), "fc")
register("functions", "modulus", functools.partial(_apply_math_function, lambda z: lax.abs(z) * lax.sign(z)), "c")
register("functions", "large-angle sine", lambda draw, x: quantize(jnp.sin(to_small_integers(x) * 2**24)), "f")

register_lax_functions("movement", "stop_gradient optimization_barrier", _apply_unary, ALL)
register("movement", "copy", lambda draw, x: checkpoint_name(jnp.copy(x), "copy"))
register("movement", "transpose", lambda draw, x: lax.transpose(x, draw.sample(range(x.ndim), x.ndim)), rank=2)
register(
    "movement", "reshape", lambda draw, x: x.reshape(draw.choice([x.shape[::-1], (-1,), (-1, x.shape[0], 1)])), rank=1
)
register("movement", "squeeze", lambda draw, x: jnp.squeeze(x))
register("movement", "rev", lambda draw, x: lax.rev(x, draw.axes(x)), rank=1)
register(
    "movement", "roll", lambda draw, x: jnp.roll(x, draw.choice([1, -2, draw.integers_below(5)]), draw.axis(x)), rank=1
)
register("movement", "tile", lambda draw, x: jnp.tile(x, [draw.randint(1, 2) for _ in x.shape]), rank=1)
register("movement", "stack", lambda draw, x: jnp.stack([x, draw.array_like(x)], draw.randint(0, x.ndim)))
register("movement", "unstack", lambda draw, x: jnp.unstack(x[..., :3], axis=-1), rank=1)
register("movement", "split", lambda draw, x: jnp.split(x, [draw.randint(0, x.shape[-1])], -1), rank=1)
register("movement", "iota", lambda draw, x: lax.broadcasted_iota(draw.dtype("iufc"), x.shape, draw.axis(x)), rank=1)
register("movement", "tril", lambda draw, x: jnp.tril(x, draw.randint(-1, 1)), rank=2)
register(
    "movement", "index", lambda draw, x: x[tuple(draw.randrange(n) for n in x.shape[: draw.randint(1, x.ndim)])], rank=1
)


@register_operation("movement")
def broadcast(draw, x):
    shape = list(x.shape)
    shape.insert(axis := draw.randint(0, x.ndim), draw.choice([1, 2, 3, 9, 17]))
    return lax.broadcast_in_dim(x, shape, [i for i in range(len(shape)) if i != axis])


@register_operation("movement", rank=1)
def strided_slice(draw, x):
    sizes = draw.slice_sizes(x.shape)
    start = [draw.randint(0, n - size) for n, size in zip(x.shape, sizes, strict=True)]
    return lax.slice(x, start, np.add(start, sizes).tolist(), [draw.choice([1, 1, 2, 3, 5]) for _ in sizes])


@register_operation("movement", rank=1)
def concatenate(draw, x):
    axis = draw.axis(x)
    others = [
        draw.array_of((*x.shape[:axis], draw.randint(0, 3), *x.shape[axis + 1 :]), x.dtype)
        for _ in range(draw.randint(1, 2))
    ]
    return lax.concatenate(draw.sample([x, *others], 1 + len(others)), axis)


@register_operation("movement", rank=1)
def pad(draw, x):
    draw_padding = lambda n: draw.randint(-min(2, n // 2), 2)
    return lax.pad(
        x,
        draw.array_of((), x.dtype),
        [(draw_padding(n), draw_padding(n), draw.choice([0, 0, 0, 1, 2])) for n in x.shape],
    )


def _draw_start_indices(draw, x):
    dtype = draw.dtype(INTEGERS)
    return [draw.indices(n, (), dtype) if draw.bernoulli(0.7) else dtype.type(draw.randint(0, 3)) for n in x.shape]


def _draw_index(draw, x):
    """Draw an index for `x.at` that covers one or two axes."""
    shape, first = draw.choice([(), (), (2,), (5,), (19,), (2, 3)]), draw.axis(x)
    indexed = [draw.indices(n, shape, np.int32) for n in x.shape[first : first + draw.randint(1, 2)]]
    return (*[slice(None)] * first, *indexed)


@register_operation("indexing", rank=1)
def dynamic_slice(draw, x):
    return lax.dynamic_slice(
        x, _draw_start_indices(draw, x), draw.slice_sizes(x.shape), allow_negative_indices=draw.bernoulli()
    )


@register_operation("updates", rank=1)
def dynamic_update_slice(draw, x):
    return lax.dynamic_update_slice(x, draw.array_of(draw.slice_sizes(x.shape), x.dtype), _draw_start_indices(draw, x))


@register_operation("updates", rank=1)
def copy_slice(draw, x):
    return lax.dynamic_update_slice(x, dynamic_slice(draw, x), _draw_start_indices(draw, x))


@register_operation("indexing", rank=1)
def gather(draw, x):
    return x.at[_draw_index(draw, x)].get(mode=draw.choice(["clip", "fill"]))


@register_operation("indexing", rank=1)
def gather_windows(draw, x):
    dimension_numbers = lax.GatherDimensionNumbers(tuple(range(1, x.ndim + 1)), (), tuple(range(x.ndim)))
    starts = draw.indices(max(x.shape), (draw.randint(1, 3), x.ndim))
    return lax.gather(x, starts, dimension_numbers, draw.slice_sizes(x.shape), mode="clip")


@register_operation("indexing", rank=1)
def take_along_axis(draw, x):
    axis = draw.axis(x)
    return jnp.take_along_axis(
        x, draw.indices(x.shape[axis], x.shape, np.int32), axis, mode=draw.choice(["clip", "fill"])
    )


def _scatter(method, draw, x):
    index = _draw_index(draw, x)
    shape = (*x.shape[: sum(isinstance(i, slice) for i in index)], *index[-1].shape, *x.shape[len(index) :])
    if method in ("add", "subtract"):
        x = to_exact_summands(x, 20)
        updates = to_small_integers(draw.array_of(shape, x.dtype))
    else:
        # With duplicate indices, which update wins is implementation-defined.
        updates = (
            jnp.full(shape, draw.array_of((), x.dtype))
            if method == "set" and index[-1].ndim
            else draw.array_of(shape, x.dtype)
        )
    return getattr(x.at[index], method)(updates, mode=draw.choice(["clip", "drop"]))


for _method, _families in dict(set=ALL, add=NUMBERS, subtract=REALS, multiply=INTEGERS, min=REALS, max=REALS).items():
    register("updates", f"scatter {_method}", functools.partial(_scatter, _method), _families, 1)


@register_operation("updates", "iuf", 1)
def scatter_windows(draw, x):
    dimension_numbers = lax.ScatterDimensionNumbers(tuple(range(1, x.ndim + 1)), (), tuple(range(x.ndim)))
    starts, updates = (
        draw.indices(max(x.shape), (3, x.ndim), np.int32),
        draw.array_of((3, *draw.slice_sizes(x.shape)), x.dtype),
    )
    return lax.scatter_add(to_small_integers(x), starts, to_small_integers(updates), dimension_numbers)


def _to_signs(x):
    """Map floats to 1 or -1, so that multiplying them is exact."""
    return jnp.where(x > 0, 1, -1).astype(x.dtype) if get_dtype_family(x.dtype) in FLOATS else x


_apply_along_axis = lambda f, draw, x: f(x, draw.axis(x), reverse=draw.bernoulli())
_apply_over_axes = lambda f, draw, x: f(x, draw.axes(x))
register_lax_functions("reductions", "reduce_max reduce_min", _apply_over_axes, "b" + REALS, 1)
register_lax_functions("reductions", "reduce_and reduce_or reduce_xor", _apply_over_axes, "biu", 1)
register_lax_functions(
    "reductions", "reduce_sum", lambda f, draw, x: _apply_over_axes(f, draw, to_exact_summands(x, x.size)), NUMBERS, 1
)
register_lax_functions(
    "reductions", "reduce_prod", lambda f, draw, x: _apply_over_axes(f, draw, _to_signs(x)), REALS, 1
)
register_lax_functions("reductions", "argmax argmin", lambda f, draw, x: f(x, draw.axis(x), np.int32), "b" + REALS, 1)
register_lax_functions("scans", "cummax cummin", _apply_along_axis, REALS, 1)
register_lax_functions(
    "scans", "cumsum", lambda f, draw, x: _apply_along_axis(f, draw, to_exact_summands(x, x.size)), NUMBERS, 1
)
register_lax_functions("scans", "cumprod", lambda f, draw, x: _apply_along_axis(f, draw, _to_signs(x)), REALS, 1)
register_lax_functions(
    "scans",
    "cumlogsumexp",
    lambda f, draw, x: quantize(_apply_along_axis(f, draw, to_unit_interval(x[..., :5]))),
    "f",
    1,
)
register(
    "scans",
    "sort",
    lambda draw, x: lax.sort([x, draw.array_like(x)], draw.axis(x), num_keys=draw.randint(1, 2)),
    "b" + REALS,
    1,
)
register(
    "scans", "top_k", lambda draw, x: lax.top_k(canonicalize_bits(x), draw.randint(1, min(5, x.shape[-1]))), REALS, 1
)


@register_operation("scans", REALS, 1)
def searchsorted(draw, x):
    side, method = draw.choice(["left", "right"]), draw.choice(["scan", "compare_all"])
    return jnp.searchsorted(jnp.sort(x.ravel()[:20]), draw.array_like(x), side, method=method)


@register_operation("reductions", INTEGERS, 1)
def reduce_variadic(draw, x):
    combine = lambda a, b: (a[0] + b[0], lax.max(a[1], b[1]))
    return lax.reduce(
        (x, draw.array_like(x)), (x.dtype.type(0), x.dtype.type(np.iinfo(x.dtype).min)), combine, draw.axes(x)
    )


@register_operation("dots", NUMBERS, 1)
def dot_general(draw, x):
    axes = draw.sample(range(x.ndim), x.ndim)
    contracting = axes[: draw.choice([0, 1, 1, 1, 2])]
    batch = axes[len(contracting) :][: draw.bernoulli(0.3)]
    shape = [x.shape[axis] for axis in (*contracting, *batch)] + [draw.choice([1, 3, 8, 17, 35])] * draw.bernoulli(0.7)
    order = draw.sample(range(len(shape)), len(shape))
    other_axes = [order.index(i) for i in range(len(contracting) + len(batch))]
    other = draw.array_of([shape[i] for i in order], x.dtype)
    dimension_numbers = (contracting, other_axes[: len(contracting)]), (batch, other_axes[len(contracting) :])
    accumulator_dtype = {"h": np.float32}.get(get_dtype_family(x.dtype)) if x.size > 16 or draw.bernoulli() else None
    return lax.dot_general(
        to_small_integers(x), to_small_integers(other), dimension_numbers, "highest", accumulator_dtype
    )


register(
    "dots",
    "gram",
    lambda draw, x: jnp.matmul(to_small_integers(x), to_small_integers(x).mT, precision="highest"),
    "iufc",
    2,
)


@register_operation("dots", "f", 2)
def convolve(draw, x):
    x = to_small_integers(x.reshape(1, -1, x.shape[-1])[:, :3])
    weights = to_small_integers(draw.array_of((draw.randint(1, 3), x.shape[1], draw.randint(1, 3)), x.dtype))
    draw_stride = lambda: [draw.randint(1, 2)]
    return lax.conv_general_dilated(
        x, weights, draw_stride(), [(2, 3)], draw_stride(), draw_stride(), precision="highest"
    )


@register_operation("reductions", "f", 1)
def reduce_window(draw, x):
    start, combine = draw.choice([(0.0, lax.add), (-np.inf, lax.max), (np.inf, lax.min)])
    window, strides = ([draw.randint(1, min(n, 3)) for n in x.shape] for _ in range(2))
    return lax.reduce_window(to_small_integers(x), start, combine, window, strides, draw.choice(["SAME", "VALID"]))


def _draw_matrix(draw, x):
    """Draw a well-conditioned matrix."""
    n = draw.choice([1, 2, 3, 4, 5, 8])
    return to_unit_interval(resize(x, (*[2] * draw.bernoulli(0.2), n, n))) + 1.3 * n * np.eye(n, dtype=x.dtype)


def _register_linalg(name, f):
    register("matrices", name, lambda draw, x: jax.tree.map(quantize, f(draw, _draw_matrix(draw, x))), "f")


def _triangular_solve(draw, a):
    flags = {name: draw.bernoulli() for name in ("left_side", "lower", "transpose_a", "unit_diagonal")}
    return lax.linalg.triangular_solve(a, to_unit_interval(draw.array_like(a)) * math.e, **flags)


_register_linalg("cholesky", lambda draw, a: jnp.linalg.cholesky(a))
_register_linalg("lu", lambda draw, a: lax.linalg.lu(a[..., ::-1, :]))
_register_linalg("inverse", lambda draw, a: 9 * jnp.linalg.inv(a))
_register_linalg("qr", lambda draw, a: jnp.linalg.qr(a))
_register_linalg("triangular_solve", _triangular_solve)
_register_linalg(
    "tridiagonal_solve", lambda draw, a: lax.linalg.tridiagonal_solve(a[..., 0] / 99, a.max(-1), a[..., 0] / 99, a)
)


def _draw_key(draw):
    return random.fold_in(random.key(draw.array_of((), np.int32)), draw.array_of((), np.uint32))


register("keys", "bits", lambda draw, x: random.bits(_draw_key(draw), x.shape, draw.dtype("u")))
register(
    "keys",
    "split keys",
    lambda draw, x: random.key_data(random.split(random.clone(_draw_key(draw)), draw.randint(1, 9))),
)
register(
    "keys",
    "randint",
    lambda draw, x: random.randint(random.wrap_key_data(draw.array_of((2,), np.uint32)), x.shape, 0, 9, "i4"),
)
register("keys", "uniform", lambda draw, x: jnp.floor(16 * random.uniform(_draw_key(draw), x.shape, x.dtype)), "f")

# The relative frequency of each group.
GROUPS = {
    **{"arithmetic": 6, "bits": 3, "functions": 1.5, "movement": 6, "indexing": 3, "updates": 5},
    **{"reductions": 3, "scans": 1.2, "dots": 2, "matrices": 0.4, "keys": 0.4},
}
