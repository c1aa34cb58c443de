"""The operations that a statement can apply. Results have moderate magnitudes, which bounds rounding errors."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random
from jax.scipy.linalg import lu_factor, solve_triangular

from tests.differential.programs import Apply, iterate_statements
from tests.fuzz import operations as exact
from tests.fuzz.drawing import DTYPES, Draw
from tests.ir import primitive_cases


@dataclasses.dataclass(frozen=True)
class Operation:
    """In a `signature` such as `mv>v`, letters are kinds of registers, and `>=` writes to the first argument.

    A case must allow all `required_features`. If they include `flow` or `seed`, that is the first argument of `f`.
    """

    family: str
    signature: str
    f: Callable
    required_features: frozenset[str]


OPERATIONS: dict[str, Operation] = {}


def register_operation(family, name, signature, f, features=""):
    OPERATIONS[name] = Operation(family, signature, f, frozenset(features.split()))


def get_operations(case):
    return [OPERATIONS[s.operation] for s in iterate_statements(case.body) if isinstance(s, Apply)]


def uses_feature(case, feature):
    return any(feature in operation.required_features for operation in get_operations(case))


def make_offsets(x):
    return np.cos(1 + np.arange(x.size)).reshape(x.shape).astype(x.dtype)


def make_identity(m):
    return np.eye(len(m), dtype=m.dtype)


def make_diagonally_dominant(m):
    return jnp.tanh(m.real).astype(m.dtype) / len(m) + 2 * make_identity(m)


def make_positive_definite(m):
    return (make_diagonally_dominant(m) + make_diagonally_dominant(m).T) / 2


register_plain = functools.partial(register_operation, "plain")
register_plain("sine", "ss>s", lambda a, b: jnp.sin(a.real) + b / 2)
register_plain("multiply", "vv>v", lambda a, b: jnp.tanh(a.real) * b)
register_plain("mix", "vv>v", lambda a, b: a / 2 - b / 3)
register_plain("scale", "vs>v", lambda v, s: v * jnp.cos(s.real))
register_plain("gaussian", "v>v", lambda v: jnp.exp(-(v.real**2)) * v)
register_plain("softplus_gate", "vv>v", lambda a, b: jax.nn.softplus(a.real) * jax.nn.sigmoid(b.real))
register_plain("tanh_matrix", "m>m", lambda m: jnp.tanh(m.real))
register_plain("sum", "v>s", lambda v: jnp.sum(v) / max(len(v), 4))
register_plain("max", "v>s", lambda v: jnp.max(v, initial=-2), "exact")
register_plain("softmax", "v>v", jax.nn.softmax, "real nonempty")
register_plain("cumsum", "v>v", lambda v: jnp.cumsum(v) / max(len(v), 4))
register_plain("flip", "v>v", lambda v: -v[::-1])
register_plain("roll", "v>v", lambda v: jnp.roll(v, 1) * jnp.cos(v.real))
register_plain("concatenate", "m>m", lambda m: jnp.concatenate([jnp.sin(m[1:].real), m[:1] / 2]))
register_plain("transpose", "m>m", lambda m: m.T)
register_plain("select", "ivv>v", lambda i, a, b: jnp.where(i % 2 == 0, a, b))
register_plain("from_integer", "i>s", lambda i: (i % 5).astype(np.float32) / 4)
register_plain("stop_gradient", "vv>v", lambda a, b: lax.stop_gradient(a) / 2 + b / 2)
register_plain("barrier", "v>v", lax.optimization_barrier)
for kind in "svmi":
    register_plain(f"copy_{kind}", f"{kind}>{kind}", lambda x: x, "inline")
register_plain("literal", ">s", lambda: 0.75, "inline")
register_plain("zero", ">s", lambda: 0.0, "inline")
register_plain("literal_integer", ">i", lambda: 2, "inline")

register_integer = functools.partial(register_operation, "integer")
register_integer("increment", "i>=", lambda i: i + 1)
register_integer("hash", "ii>i", lambda i, j: (3 * i + j + 1) % 13 - 2)
register_integer("add_integer", "ii>=", lambda i, j: i + j)
register_integer("sign", "s>i", lambda s: (s > 0.123).astype(np.int32), "exact")
register_integer("extra_step", "zi>z", lambda z, i: jnp.where(i % 3 == 0, jnp.flip(z), (i % 7).astype(z.dtype)))
register_integer("extra_count", "z>i", lambda z: jnp.sum(z != 0))
register_integer(
    "extra_update", "zi>=", lambda z, i: z.ravel().at[i].set((i % 3).astype(z.dtype)).reshape(z.shape), "extra_nonempty"
)
register_integer(
    "integer_dot", "ii>i", lambda i, j: (i * np.arange(6).reshape(2, 3) @ (j + np.eye(3, dtype=int))).sum() % 9
)


def _apply_exact_operation(name, seed, z, other, i):
    """Apply one of the kernel fuzzer's operations."""
    draw = Draw(seed, [jnp.asarray(i, np.int32), other, z], [z.dtype.name, *(names[0] for names in DTYPES.values())])
    return functools.reduce(exact.merged, [y for y in exact.OPERATIONS[name](draw) if y.size], z)


for _name, _operation in exact.OPERATIONS.items():
    # Outside a kernel, XLA does not round every 16-bit result.
    _features = "seed extra_nonempty kernel_type" + " extra_not_half" * (_operation.group == "functions")
    register_operation(
        f"exact {_operation.group}",
        f"exact {_name}",
        "zzi>=",
        functools.partial(_apply_exact_operation, _name),
        _features,
    )


def _apply_to_small_matrix(f, i):
    matrices = np.random.default_rng(0).uniform(0.1, 0.9, (8, 4, 4)).astype(np.float32)
    to_numbers = lambda y: random.key_data(y) % 9 if "key" in str(y.dtype) else y % 9 if y.dtype.kind == "u" else y
    return jnp.sin(sum(abs(to_numbers(y)).mean() for y in jax.tree.leaves(f(jnp.asarray(matrices)[i % 8]))))


_ROUTINES = primitive_cases.OTHERS | primitive_cases.FLOATS_ONLY | primitive_cases.FLOAT32
_ROUTINES |= {name: primitive_cases.SIMPLE[name] for name in ("empty", "polynomial") if name in primitive_cases.SIMPLE}
for _name, _f in (_ROUTINES | primitive_cases.UNBATCHED).items():
    _features = "x32" + " unmapped values" * (_name in primitive_cases.UNBATCHED)
    _features += " callbacks io" * (_name in ("prints", "io_callback", "pure_callback", "refs", "dce_sink"))
    if _name != "rng_uniform":  # nondeterministic
        register_operation(
            "routines", f"routine {_name}", "i>s", functools.partial(_apply_to_small_matrix, _f), _features
        )

# Each is smooth between 0 and 1.
_SMOOTH_NAMES = """sqrt rsqrt cbrt exp exp2 expm1 log log2 log1p logistic sin cos tan sinh cosh asin acos atan asinh
atanh erf erfc erf_inv lgamma digamma bessel_i0e bessel_i1e square"""
_apply_smooth_function = lambda f, v: jnp.tanh(f(0.5 + jnp.sin(v) / 4)) / 2
for _name in filter(functools.partial(hasattr, lax), _SMOOTH_NAMES.split()):
    register_operation("smooth", _name, "v>v", functools.partial(_apply_smooth_function, getattr(lax, _name)), "exact")
register_operation("smooth", "pow", "vv>v", lambda a, b: (1 + jnp.sin(a) / 2) ** jnp.cos(b) / 2, "exact")
register_operation("smooth", "atan2", "vv>v", lambda a, b: jnp.arctan2(a, 2 + jnp.sin(b)), "exact")

register_mixed_precision = functools.partial(register_operation, "mixed", features="real")
register_mixed_precision("downcast", "v>w", lambda v: v)
register_mixed_precision("upcast", "w>v", lambda w: w)
register_mixed_precision("low_precision_step", "ww>w", lambda a, b: jnp.tanh(a) / 2 + b / 4)
register_mixed_precision("add_low_precision", "vw>=", lambda total, w: total + w.astype(total.dtype))
register_mixed_precision(
    "low_precision_factor", "vvw>=", lambda total, v, w: total + (v.astype(w.dtype) * jnp.cos(w)).astype(v.dtype)
)
# The factor is 1, but passes cannot prove that it is loop-invariant.
register_mixed_precision(
    "low_precision_term", "vvw>=", lambda total, v, w: total + v.astype(w.dtype) * (total < 1e30).astype(w.dtype)
)
register_mixed_precision(
    "low_precision_weights", "mw>v", lambda m, w: jnp.tanh((m.astype(w.dtype) @ w).astype(m.dtype) / max(len(w), 1))
)
for _name in ("bfloat16", "float8_e4m3fn", "float8_e5m2", "int4"):
    register_mixed_precision(
        f"round_trip_{_name}", "vi>v", lambda v, i, dtype=_name: v / 2 + (i % 4).astype(dtype).astype(v.dtype)
    )

register_dot = functools.partial(register_operation, "dots")
register_dot("matvec", "mv>v", lambda m, v: m @ v / max(len(v), 1))
register_dot("vecmat", "vm>v", lambda v, m: jnp.tanh((v @ m).real / max(len(v), 1)))
register_dot("inner", "vv>s", lambda a, b: jnp.tanh((a @ b).real / max(len(a), 1)))
register_dot("matmul", "mm>m", lambda a, b: jnp.tanh((a @ b).real / max(len(a), 1)))
register_dot("matmul_transposed", "mm>m", lambda a, b: jnp.einsum("ij,kj->ik", a, b) / max(2 * len(a), 1))
register_dot("gram", "m>m", lambda m: jnp.tanh(jnp.einsum("ij,kj->ik", m, m).real / max(len(m), 1)))
register_dot("rowwise", "mm>v", lambda a, b: jnp.tanh(jnp.einsum("ij,ij->i", a, b).real / max(len(a), 1)))
register_dot(
    "float32_dot", "mv>v", lambda m, v: jnp.dot(m, v, preferred_element_type=np.float32) / max(len(v), 4), "half"
)
register_dot("convolve", "v>v", lambda v: jnp.convolve(v, make_offsets(v), "same") / len(v), "nonempty")

register_sum = functools.partial(register_operation, "sums")
for kind in "svm":
    register_sum(f"add_{kind}", f"{kind}{kind}>=", lambda total, x: total + x)
register_sum("add_literal", "s>=", lambda total: total + 0.5)
register_sum("add_scalar", "vs>=", lambda total, s: total + s)
register_sum("add_sine", "ss>=", lambda total, s: jnp.sin(s.real) + total)
register_sum(
    "add_outer", "mvv>=", lambda total, a, b: total + jnp.einsum("i,j->ij", jnp.tanh(a.real).astype(a.dtype), b / 4)
)
register_sum("add_matmul", "mmm>=", lambda total, a, b: total + -(jnp.tanh(a.real) / max(len(a), 1) @ b).T)
register_sum("add_inner", "svv>=", lambda total, a, b: total + jnp.sin(a.real) @ b)
register_sum("add_matvec", "vmv>=", lambda total, m, v: total + m @ (jnp.sin(v.real) / max(len(v), 1)))

register_read = functools.partial(register_operation, "reads")
register_read("read_row", "bi>v", lambda b, i: b[i], "nonempty")
register_read("read_first", "b>v", lambda b: b[1])
register_read("read_element", "hi>s", lambda h, i: h[i])
register_read("read_window", "hi>s", lambda h, i: lax.dynamic_slice(h, [i], [2]).sum() / 2)
register_read("gather", "hii>s", lambda h, i, j: h.at[jnp.stack([i, j, i])].get(mode="fill", fill_value=0.5).sum() / 3)
register_read(
    "gather_rows", "bi>v", lambda b, i: jnp.take(b, i + np.array([0, 3]), 0, mode="clip").sum(0) / 2, "nonempty"
)

register_update = functools.partial(register_operation, "updates")
register_update("write_row", "biv>=", lambda b, i, v: b.at[i].set(v))
register_update("update_row", "biv>=", lambda b, i, v: lax.dynamic_update_index_in_dim(b, v, i, 0))
register_update("update_element", "his>=", lambda h, i, s: lax.dynamic_update_index_in_dim(h, s, i.astype(np.uint8), 0))
register_update("update_all", "vvi>=", lambda a, b, i: lax.dynamic_update_slice(a, b, [i]))
register_update("write_element", "his>=", lambda h, i, s: h.at[3 * i].set(s, mode="drop"))
register_update("write_clipped", "his>=", lambda h, i, s: h.at[3 * i].set(s, mode="clip", wrap_negative_indices=False))
register_update("write_column", "miv>=", lambda m, i, v: m.at[:, i].set(v), "nonempty")
register_update("add_to_elements", "hiis>=", lambda h, i, j, s: h.at[jnp.stack([i, j, i])].add(s / 4))
register_update("add_to_rows", "biv>=", lambda b, i, v: b.at[i + np.array([0, 2])].add(v / 4, mode="clip"))
register_update("scale_element", "his>=", lambda h, i, s: h.at[i].multiply(jnp.cos(s.real).astype(h.dtype)))
register_update("max_element", "his>=", lambda h, i, s: h.at[i].max(s), "exact")
register_update("apply_to_element", "hi>=", lambda h, i: h.at[i].apply(jnp.negative), "values")
register_update("swap_elements", "hii>=", lambda h, i, j: h.at[i].set(h[j]).at[j].set(h[i]))
register_update("shift_row", "bi>=", lambda b, i: lax.dynamic_update_index_in_dim(b, b[i] / 2 + b[0] / 3, i + 1, 0))

register_linalg = functools.partial(register_operation, "linalg")
register_linalg("cholesky", "m>m", lambda m: jnp.linalg.cholesky(make_positive_definite(m)), "lapack")
register_linalg(
    "raw_cholesky",
    "m>m",
    lambda m: lax.linalg.cholesky(m + make_identity(m), symmetrize_input=False),
    "lapack values small",
)
register_linalg("solve", "mv>v", lambda m, v: jnp.linalg.solve(make_diagonally_dominant(m)[::-1], v), "lapack")
register_linalg("inverse", "m>m", lambda m: jnp.linalg.inv(make_diagonally_dominant(m)), "lapack")
register_linalg(
    "log_determinant", "m>s", lambda m: jnp.linalg.slogdet(make_diagonally_dominant(m))[1] / len(m), "lapack"
)
register_linalg("raw_lu", "m>m", lambda m: lu_factor(m + make_offsets(m))[0], "lapack exact values small")
register_linalg(
    "lower_solve", "mv>v", lambda m, v: solve_triangular(make_diagonally_dominant(m), v, lower=True), "lapack"
)
register_linalg(
    "raw_solve", "mv>v", lambda m, v: jnp.tanh(solve_triangular(m, v, trans=1)), "lapack exact values small"
)
register_linalg(
    "right_solve",
    "mm>m",
    lambda a, b: lax.linalg.triangular_solve(make_diagonally_dominant(a), b, transpose_a=True, unit_diagonal=True) / 2,
    "lapack",
)

register_search = functools.partial(register_operation, "search")
register_search("argmax", "h>i", lambda h: jnp.argmax(h + make_offsets(h)), "exact")
register_search("argmin", "m>i", lambda m: jnp.argmin(m + make_offsets(m), 0).sum(), "exact nonempty")
register_search("argmax_of_ties", "i>i", lambda i: jnp.argmax((i * np.arange(7) % 3).astype(np.int8)))
register_search("sort", "v>v", lambda v: jnp.sort(v + make_offsets(v)), "exact")
register_search("argsort", "ii>i", lambda i, j: jnp.argsort((i * np.arange(4) + j) % 3 - 1) @ np.arange(4))
register_search("top_k", "h>s", lambda h: lax.top_k(h + make_offsets(h), 2)[0][1], "exact")
register_search("fft", "v>v", lambda v: jnp.fft.fft(v).real / len(v), "lapack")

register_random = functools.partial(register_operation, "keys")
register_random("split", "k>k", lambda k: random.split(k)[1])
register_random("split_many", "k>k", lambda k: random.split(k, (2, 3))[1, 2])
register_random("fold_in", "ki>k", lambda k, i: random.fold_in(k, i))
register_random("fold_in_many", "k>k", lambda k: jax.vmap(random.fold_in, (None, 0))(k, np.arange(3))[2], "threefry")
register_random("normal", "vk>v", lambda v, k: v / 2 + random.normal(k, v.shape, np.float32).astype(v.dtype))
register_random("uniform", "k>s", lambda k: random.uniform(k, (), np.float32))
register_random("randint", "k>i", lambda k: random.randint(k, (), 0, 9, np.int32))
register_random("many_keys", "k>i", lambda k: jax.vmap(random.bits)(random.split(k, 3)).sum() % 11, "threefry")
for bits in (8, 16, 32, 64):
    draw = lambda k, bits=bits: (random.bits(k, (3,), f"uint{bits}") % 5).sum()
    register_random(f"bits_{bits}", "k>i", draw, "x64" if bits == 64 else "")
for _name in ("threefry4x32", "philox2x32", "philox4x32"):
    register_random(
        _name, "i>i", lambda i, impl=_name: random.bits(random.split(random.key(i, impl=impl))[1], (), np.uint32) % 11
    )


@jax.custom_jvp
def _sin_with_jvp(v):
    return jnp.sin(v)


@jax.custom_jvp
def _sin_with_first_order_jvp(v):
    return jnp.sin(v)


@jax.custom_vjp
def _sin_with_vjp(v, s):
    return jnp.sin(v) + s / 2


@jax.custom_vjp
def _clip_cotangent(v):
    return v


# The rules are not the true derivatives, so that a dropped rule changes the result.
_sin_with_jvp.defjvp(lambda primals, tangents: (_sin_with_jvp(*primals), tangents[0] * jnp.cos(2 * primals[0])))
_sin_with_first_order_jvp.defjvp(lambda primals, tangents: (jnp.sin(*primals), tangents[0] * jnp.cos(2 * primals[0])))
_sin_with_vjp.defvjp(lambda v, s: (jnp.sin(v) + s / 2, v), lambda v, ct: (ct * jnp.cos(2 * v), ct.sum() / 4))
_clip_cotangent.defvjp(lambda v: (v, None), lambda _, ct: (jnp.tanh(ct),))

_sin_with_vmap = jax.custom_batching.custom_vmap(jnp.sin)
_sin_with_vmap.def_vmap(lambda size, is_mapped, v: (2 * jnp.sin(v / 2) * jnp.cos(v / 2), True))
_roll_batch_axis = jax.custom_batching.custom_vmap(lambda v: v)
_roll_batch_axis.def_vmap(lambda size, is_mapped, v: (jnp.roll(v, 1, 0), True))

register_cross_batch = functools.partial(register_operation, "cross_batch", features="cross_batch")
register_cross_batch("roll_batch_axis", "v>v", lambda v: v / 2 + _roll_batch_axis(lax.stop_gradient(v)) / 2)
register_cross_batch("rbg", "i>i", lambda i: random.bits(random.key(i, impl="rbg"), (), np.uint32) % 11)
register_cross_batch("raw_rbg", "i>i", lambda i: lax.rng_bit_generator(jnp.full(4, i).astype(np.uint32), ())[1] % 11)

register_custom = functools.partial(register_operation, "custom")
register_custom("custom_vmap", "v>v", lambda v: v / 2 + _sin_with_vmap(lax.stop_gradient(v)) / 2, "real")
register_custom("custom_jvp", "v>v", _sin_with_jvp, "real")
register_custom("custom_jvp_once", "v>v", _sin_with_first_order_jvp, "real")
register_custom("custom_vjp", "vs>v", _sin_with_vjp, "real reverse")
register_custom("clip_gradient", "v>v", _clip_cotangent, "real reverse unmapped")
register_custom("relu", "v>v", lambda v: jax.nn.relu(v + make_offsets(v)), "exact")

register_guarded = functools.partial(register_operation, "guarded")
register_guarded("nan_if_inactive", "gs>s", lambda g, s: jnp.sqrt(g * (1 + s * s)) / 2, "real")
register_guarded("nans_if_inactive", "gvm>v", lambda g, v, m: jnp.log(g * (2 + jnp.tanh(m @ v))), "real")
register_guarded("inf_if_inactive", "gv>v", lambda g, v: v / (g + 1), "real")


def _run_affine_scan(flow, m, **options):
    compose = lambda first, second: (first[0] * second[0], first[1] * second[0] + second[1])
    return flow.associative_scan(compose, (jnp.cos(m.real).astype(m.dtype) / 2, m), **options)[1]


def _find_root(flow, v):
    target = 1 + jnp.tanh(v) ** 2
    newton = lambda f, x: flow.fori_loop(0, 5, lambda _, x: x - f(x) / (2 * x), x, 5)
    divide = lambda g, y: y / g(jnp.ones_like(y))
    return flow.custom_root(
        lambda x: x * x - target, jnp.ones_like(v), newton, divide, compute_reference=lambda: jnp.sqrt(target)
    )


def _solve_linear_system(flow, m, v):
    a = make_positive_definite(m)
    solve = lambda _, b: jnp.linalg.solve(a, b)
    return flow.custom_linear_solve(lambda x: a @ x, v, solve, symmetric=True, compute_reference=lambda: solve(None, v))


def _run_loop_with_jvp(flow, m):
    f = jax.custom_jvp(lambda m: flow.map(jnp.sin, m))
    f.defjvp(lambda primals, tangents: (f(*primals), tangents[0] / 2))
    return f(m)


register_control_flow = functools.partial(register_operation, "control_flow")
register_control_flow("associative_scan", "m>m", _run_affine_scan, "flow small")
register_control_flow(
    "associative_scan_reverse", "m>m", functools.partial(_run_affine_scan, reverse=True, axis=1), "flow small"
)
register_control_flow("custom_root", "v>v", _find_root, "flow exact small")
register_control_flow("custom_linear_solve", "mv>v", _solve_linear_system, "flow exact small")
register_control_flow(
    "map_items", "vv>v", lambda flow, a, b: jnp.subtract(*flow.map_items(jnp.sin, [a, b])), "flow real"
)
register_control_flow("loop_with_jvp", "m>m", _run_loop_with_jvp, "flow real small")

register_effect = functools.partial(register_operation, "effects")
register_effect("callback", "i>=", lambda flow, i: flow.call_debug_callback(i), "flow callbacks")
register_effect("io_callback", "i>=", lambda flow, i: flow.call_io_callback_for_effect(i), "flow callbacks io")
register_effect("io_result", "i>i", lambda flow, i: flow.call_io_callback(i), "flow callbacks io values")
register_effect("pure_callback", "gi>i", lambda flow, g, i: flow.call_pure_callback(g, i), "flow callbacks real")
register_effect("ref_add", "is>=", lambda flow, i, s: flow.add_to_ref(i, s), "flow refs")
register_effect("ref_read", "i>s", lambda flow, i: flow.read_ref(i), "flow refs")
