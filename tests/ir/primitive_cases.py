"""For each of JAX's primitives, a function of a 4 by 4 matrix that uses it, or the reason why there is none."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import io_callback
from jax.extend import random as random_impls
from jax.lax import linalg


def _create_cases(names, call, module=lax):
    """Return a case `call(function, x)` for each of `names` that this JAX version has in `module`."""
    functions = {name: getattr(module, name) for name in names.split() if hasattr(module, name)}
    return {name: functools.partial(call, function) for name, function in functions.items()}


def _is_key(x):
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _compute_index(x):
    return (jax.random.key_data(x)[0, 0, 0] if _is_key(x) else 4 * x[0, 0].real).astype(np.int32) & 3


def _create_key(x, impl="threefry2x32"):
    return x[0, 0] if _is_key(x) else random.key(_compute_index(x), impl=impl)


def _scatter_rows(method, x):
    return getattr(x.at[jnp.stack([_compute_index(x), 4])], method)(x[1:3], mode="drop")


def _reduce_window(x, start, combine):
    return lax.reduce_window(x, np.array(start, x.dtype), combine, (2, 2), (1, 1), "VALID")


def _update_ref(x):
    ref = jax.new_ref(x)
    ref[0] = ref[1]
    jax.ref.addupdate(ref, 2, x[3])
    return jax.ref.freeze(ref)


def _emit_debug_effects(x):
    jax.debug.callback(lambda _: None, x)
    jax.debug.print("", ordered=False)
    return x


_jvp_square = jax.custom_jvp(lambda x: x * x)
_jvp_square.defjvp(lambda xs, ts: (xs[0] * xs[0], ts[0]))
_vjp_square = jax.custom_vjp(lambda x: x * x)
_vjp_square.defvjp(lambda x: (x * x, None), lambda _, g: (g,))
_roll_batch = jax.custom_batching.custom_vmap(lambda x: x)
_roll_batch.def_vmap(lambda size, batched, x: (jnp.roll(x, 1, 0), True))


def _make_positive_definite(x):
    return x @ x.conj().T + jnp.eye(4, dtype=x.dtype)


def _apply_max_pool(x):
    return _reduce_window(x, -np.inf, lax.max)


# These need no library and no loop, so the most passes and rules apply to them.
SIMPLE = {
    **_create_cases(
        "abs neg sign floor ceil round square sqrt rsqrt cbrt exp exp2 exp2m1 expm1 log log2 log1p log2p1 logistic "
        "sin cos tan sinh cosh tanh asin acos atan asinh atanh sinpi cospi tanpi asinpi acospi atanpi "
        "erf erfc erf_inv lgamma digamma bessel_i0e bessel_i1e one_minus_square is_finite real imag conj "
        "bitwise_not clz population_count stop_gradient stage optimization_barrier",
        lambda f, x: f(x[0]),
    ),
    **_create_cases(
        "add sub mul mulhi div rem pow max min atan2 atan2pi nextafter complex eq ne lt le gt ge "
        "bitwise_and bitwise_or bitwise_xor shift_left shift_right_logical shift_right_arithmetic",
        lambda f, x: f(x[0], x[1]),
    ),
    **_create_cases("fma", lambda f, x: f(*x[:3].astype(jnp.promote_types(x.dtype, np.float32)))),
    **_create_cases("fmuladd clamp", lambda f, x: f(x[0], x[1], x[2])),
    **_create_cases(
        "reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or reduce_xor rev", lambda f, x: f(x, [1])
    ),
    **_create_cases("cumsum cumprod cummax cummin", lambda f, x: f(x[0])),
    **_create_cases("argmax argmin", lambda f, x: f(x.real, 1, np.int32)),
    **_create_cases("polynomial", lambda f, x: f(x[0], list(x[1:]))),
    "acosh": lambda x: lax.acosh(x[0] + 1),
    "integer_pow": lambda x: x[0] ** 3,
    "select_n": lambda x: lax.select_n(jnp.arange(4) < 2, x[0], x[1]),
    "casts": lambda x: [x[0].real.astype(dtype) for dtype in (np.int8, np.float16, jnp.float8_e4m3fn)],
    "bitcast_convert_type": lambda x: lax.bitcast_convert_type(x[0], np.uint8),
    "reduce_precision": lambda x: lax.reduce_precision(x[0], 5, 2),
    "data_movement": lambda x: [x.T.reshape(2, 8), lax.broadcast(x[0], [2]), jnp.tile(x[1], 2), jnp.copy(x[2])],
    "split_and_stack": lambda x: [jnp.concatenate(jnp.split(x, 2)[::-1]), jnp.stack(jnp.unstack(x), 1)],
    "pad": lambda x: lax.pad(x[0], x[1, 0], [(1, -1, 1)]),
    "empty": lambda x: lax.dynamic_update_slice(lax.empty((4,), x.dtype), x[0], [0]),
    "name": lambda x: checkpoint_name(x[0], "row"),
    "dot_general": lambda x: [x @ x, x @ x[0], jnp.einsum("ij,ij->i", x, x)],
    "indexed_reads": lambda x: [x[_compute_index(x)], x[jnp.stack([_compute_index(x), 9])]],
    "dynamic_update_slice": lambda x: lax.dynamic_update_index_in_dim(x, x[0], _compute_index(x), 0),
    **{
        method: functools.partial(_scatter_rows, method)
        for method in ("set", "add", "subtract", "multiply", "min", "max")
    },
}

FLOATS_ONLY = {
    "cumlogsumexp": lambda x: lax.cumlogsumexp(x[0]),
    "add_any": lambda x: jax.grad(lambda y: (y * y * y).sum().real)(x[0]),
    "pooling": lambda x: [jax.jvp(_apply_max_pool, [x], [x.T]), jax.grad(lambda y: _apply_max_pool(y).sum())(x)],
}

OTHERS = {
    "sort": lambda x: lax.sort(x[0]),
    "top_k": lambda x: lax.top_k(x[0].astype(np.float32) if x.dtype.kind in "bc" else x[0], 2),
    "reduce": lambda x: lax.reduce(x, np.zeros((), x.dtype), lambda a, b: jnp.maximum(b, a), [0]),
    "windows": lambda x: [_reduce_window(x, 0, lax.add), _reduce_window(x, 1, lax.mul)],
    "conv_general_dilated": lambda x: lax.conv(x[None], x[None, :, :2], [1], "SAME"),
    "calls": lambda x: [f(x[0]) for f in (jax.jit(jnp.flip), jax.checkpoint(jnp.flip), _jvp_square, _vjp_square)],
    "scan": lambda x: lax.scan(lambda c, row: (row, c), x[0], x),
    "while": lambda x: lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1][::-1]), (_compute_index(x), x[0])),
    "cond": lambda x: lax.cond(_compute_index(x) < 2, lambda: x[0], lambda: x[1]),
    "platform_index": lambda x: lax.platform_dependent(x, cpu=lambda x: x[0], default=lambda x: x[1]),
    "device_put": lambda x: jax.device_put(x[0], jax.devices()[0]),
}

KEYS = {
    "random_bits": lambda x: [
        random.bits(_create_key(x), (3,)),
        random.split(_create_key(x)),
        random.fold_in(random.clone(_create_key(x)), 7),
    ],
    "key_data": lambda x: random.wrap_key_data(random.key_data(_create_key(x))),
}

# These are slow to compile or have few types, and are swept in float32 alone.
FLOAT32 = {
    "total order": lambda x: [jnp.searchsorted(x[0], x[1], side, method="compare_all") for side in ("left", "right")],
    **KEYS,
    **_create_cases("igamma igammac igamma_grad_a random_gamma_grad", lambda f, x: f(x[0, 0], x[0, 1])),
    **_create_cases("lu hessenberg tridiagonal", lambda f, x: f(x), linalg),
    "special": lambda x: [lax.betainc(*x[0, :3]), lax.zeta(x[0, 0] + 2, x[0, 1]), lax.polygamma(1.0, x[0, 0])],
    "min and max windows": lambda x: [_apply_max_pool(x), _reduce_window(x, np.inf, lax.min)],
    "fft": lambda x: jnp.fft.fft(x[0]),
    "approx_top_k": lambda x: lax.approx_max_k(x[0], 2),
    "cholesky": lambda x: linalg.cholesky(_make_positive_definite(x)),
    "solves": lambda x: [
        jnp.linalg.solve(_make_positive_definite(x), x[0]),
        linalg.tridiagonal_solve(x[0], x[1] + 2, x[2], x),
    ],
    "eigenvalues": lambda x: [
        jnp.linalg.svdvals(x),
        jnp.linalg.eigvalsh(_make_positive_definite(x)),
        abs(jnp.linalg.eigvals(x)).max(),
    ],
    "schur": lambda x: jnp.trace(linalg.schur(x)[0]),
    "qr": lambda x: [linalg.qr(x), linalg.householder_product(x, x[0]), linalg.ormqr(x, x[0], x)],
    "lu_pivots_to_permutation": lambda x: linalg.lu_pivots_to_permutation(_compute_index(x)[None], 4),
    "symmetric_product": lambda x: linalg.symmetric_product(x, x, symmetrize_output=True),
    "threefry2x32": lambda x: random_impls.threefry_2x32(
        random.key_data(_create_key(x)), jnp.arange(2, dtype=np.uint32)
    ),
    "rejection": lambda x: [random.gamma(_create_key(x), x[0, 0]), random.poisson(_create_key(x), x[0, 0])],
    "pure_callback": lambda x: jax.pure_callback(np.flip, jax.typeof(x[0]), x[0], vmap_method="sequential"),
    "refs": _update_ref,
    "prints": _emit_debug_effects,
}

# Under `vmap` these depend on other batch elements, so a rule must not reorder or replace any.
CROSS_ELEMENT = {
    "custom_vmap_call": lambda x: _roll_batch(x[0]),
    "rbg": lambda x: random.bits(_create_key(x, "rbg"), (3,)),
    "rng_bit_generator": lambda x: lax.rng_bit_generator(jnp.full(4, _compute_index(x), np.uint32), (3,)),
}

# lax cannot put these in a vmapped branch.
UNBATCHED = {
    "tokens": lambda x: (lax.after_all(lax.create_token()), x[0])[1],
    "rng_uniform": lambda x: lax.rng_uniform(x[0, 0], x[0, 0] + 1e-6, ()),
    "io_callback": lambda x: io_callback(np.flip, jax.typeof(x[0]), x[0], ordered=True),
    "cholesky_update": lambda x: linalg.cholesky_update(jnp.triu(x), x[0]),
    "ragged_dot_general": lambda x: lax.ragged_dot(x, jnp.stack([x, x.T]), jnp.array([1, 3])),
    "composite": lax.composite(lambda x: x[0] * 2, name="test.double"),
    "linear_call": lambda x: jax.custom_derivatives.linear_call(lambda r, y: r * y, lambda r, t: r * t, x[0], x[1]),
    "dce_sink": lambda x: (lax.dce_sink(x), x[0])[1],
}

_REASONS = {
    "it needs a mesh, as in tests/platforms/test_devices.py": """
        all_gather all_gather_done all_gather_invariant all_gather_reduced all_gather_reduced_start all_gather_start
        all_to_all all_to_all_done all_to_all_start axis_index pbroadcast pbroadcast_done pbroadcast_dynamic
        pbroadcast_start pmax pmax_scatter pmin pmin_scatter ppermute ppermute_done ppermute_start precv preduced psend
        psum psum_done psum_invariant psum_invariant_start psum_start pvary pxor ragged_all_to_all reduce_scatter
        reduce_scatter_done reduce_scatter_start reduced_vary_cast reduced_vary_cast_p vary_unreduced_cast
        vary_unreduced_cast_p unreduced_pmax unreduced_pmin unreduced_psum unreduced_psum_start
        unreduced_reduce_scatter unreduced_reduce_scatter_start shard_map reshard sharding_constraint
        custom_partitioning inspect_sharding""",
    "it is for the hardware, layouts or memory of an accelerator": """
        cudnn_fusion dot_product_attention_bwd dot_product_attention_bwd_wrapper dot_product_attention_fp8_bwd
        dot_product_attention_fp8_bwd_wrapper dot_product_attention_fp8_fwd dot_product_attention_fp8_fwd_wrapper
        dot_product_attention_fwd dot_product_attention_fwd_wrapper scaled_dot scaled_matmul scaled_matmul_wrapper
        dot_general_ext core_map dynamic_update_slice_async_done dynamic_update_slice_async_start layout_constraint
        relayout with_memory_space_constraint pin unpin create_linear empty2 program_order xla_metadata_call
        xla_metadata_value""",
    "it belongs to export, as in tests/platforms/test_accelerators.py": """
        call_exported dim_as_value dimension_size shape_assertion""",
    "only JAX's own rules and lowerings create it": """
        accum_grad_in_ref broadcast_to call call_hi_primitive call_hi_primitive_linearized closed_call custom_lin
        custom_jvp_call_jaxpr eval_jaxpr remat_opt from_edtype to_edtype geqp3 geqrf iota_2x32_shape philox2x32
        philox4x32 threefry4x32 raw_bits select_and_scatter
        tie unreachable zeros_like eq_to le_to lt_to stage random_gamma_grad""",
    "it has no public function": "box_get box_set new_box log_extend log_read new_log run_state",
    "it reads memory that is uninitialized": "empty_ref free_ref",
    "it needs a compiled handler": "ffi_call",
    "it must be under checkify, as in the conformance tests": "check",
}
NOT_SWEPT = {name: reason for reason, names in _REASONS.items() for name in names.split()}
