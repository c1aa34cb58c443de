"""The table of each primitive's traits. `traits.py` has the queries.

The names are those of JAX's own primitives, which are distinguished from others by identity.
"""

import dataclasses
import enum

from jax.extend.core import Primitive


class InternalPrimitive(Primitive):
    """A primitive of this package, which is looked up in the table by its name."""


class Kind(enum.Enum):
    """The cost class of an operation."""

    FREE = "changes only the metadata of an array"
    MOVE = "rearranges elements in a fixed way"
    CHEAP = "an instruction for each element"
    MODERATE = "a few instructions for each element, in vector code"
    EXPENSIVE = "a function call for each element"
    REDUCTION = "reads many elements for each that it writes"
    CUMULATIVE = "reads and writes along an axis in order"
    RANDOM = "hashes a key"
    DOT = "multiplies matrices"
    READ = "reads at computed indices"
    WRITE = "writes at computed indices"
    LIBRARY = "a library routine, such as a sort or a factorization"
    CONTROL = "runs its bodies any number of times"
    CALL = "runs one body once"
    OTHER = "anything else"


@dataclasses.dataclass(frozen=True)
class Traits:
    """The defaults are those of a primitive that is not in the table."""

    kind: Kind = Kind.OTHER
    # Its results depend only on its operands, and it has no side effect.
    pure: bool = False
    # It terminates without an error for all operands.
    total: bool = False
    # Under `vmap`, each batch element gets the result that it would get without `vmap`.
    is_batch_separable: bool = False
    # It specifies an array's placement, or its position in the program is significant.
    is_pinned: bool = True
    # For a call primitive, the parameter that holds the callee.
    calls: str | None = None


UNKNOWN = Traits()
CALLBACKS = ("pure_callback", "io_callback", "debug_callback", "debug_print")


def _create_rows(kind: Kind, *names: str, **changes: bool | float | str) -> dict[str, Traits]:
    traits = Traits(kind, pure=True, total=True, is_batch_separable=True, is_pinned=False)
    return dict.fromkeys(" ".join(names).split(), dataclasses.replace(traits, **changes))  # type: ignore[arg-type]


TABLE: dict[str, Traits] = {
    **_create_rows(Kind.FREE, "broadcast_in_dim reshape squeeze stop_gradient name stage pvary constant copy"),
    **_create_rows(Kind.FREE, "random_wrap random_unwrap random_clone platform_index dim_as_value undefined"),
    **_create_rows(Kind.MOVE, "transpose slice rev pad concatenate split stack unstack iota tile zeros_like empty"),
    **_create_rows(Kind.MOVE, "bitcast_convert_type iota_2x32_shape mirror_source empty2"),
    **_create_rows(
        Kind.CHEAP,
        "add add_any sub mul mulhi fma fmuladd neg abs sign max min clamp select_n square one_minus_square integer_pow",
        "eq ne lt le gt ge eq_to le_to lt_to and or xor not is_finite floor ceil round real imag conj complex",
        "shift_left shift_right_logical shift_right_arithmetic population_count clz",
        "convert_element_type reduce_precision",
    ),
    **_create_rows(
        Kind.MODERATE, "div rem sqrt rsqrt exp exp2 log log2 log1p expm1 tanh logistic erf nextafter polynomial"
    ),
    **_create_rows(
        Kind.EXPENSIVE,
        "sin cos tan sinh cosh asin acos atan atan2 asinh acosh atanh pow cbrt erfc erf_inv lgamma digamma",
        "sinpi cospi tanpi asinpi acospi atanpi atan2pi exp2m1 log2p1 bessel_i0e bessel_i1e",
    ),
    **_create_rows(Kind.REDUCTION, "reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or reduce_xor"),
    **_create_rows(Kind.REDUCTION, "argmax argmin"),
    **_create_rows(Kind.CUMULATIVE, "cumsum cumprod cummax cummin cumlogsumexp"),
    **_create_rows(Kind.RANDOM, "random_seed random_split random_fold_in random_bits raw_bits threefry2x32"),
    **_create_rows(Kind.DOT, "dot_general"),
    **_create_rows(Kind.READ, "dynamic_slice gather"),
    **_create_rows(Kind.WRITE, "dynamic_update_slice scatter scatter-add scatter-sub scatter-mul"),
    **_create_rows(Kind.WRITE, "scatter-min scatter-max"),
    **_create_rows(Kind.LIBRARY, "conv_general_dilated"),
    **_create_rows(
        Kind.LIBRARY,
        "sort top_k fft reduce reduce_window reduce_window_sum reduce_window_max reduce_window_min",
        "select_and_scatter_add select_and_gather_add numpy_function polygamma zeta",
        "cholesky triangular_solve lu lu_pivots_to_permutation qr geqrf geqp3 householder_product ormqr",
        "hessenberg tridiagonal tridiagonal_solve",
    ),
    **_create_rows(Kind.LIBRARY, "bcoo_dot_general bcoo_transpose"),
    # These iterate until they converge, or until a draw is accepted.
    **_create_rows(
        Kind.LIBRARY, "svd eig eigh schur igamma igammac igamma_grad_a regularized_incomplete_beta", total=False
    ),
    **_create_rows(Kind.LIBRARY, "random_gamma random_gamma_grad random_poisson", total=False),
    # Under `vmap` it draws for the whole batch from the first element's key.
    **_create_rows(Kind.LIBRARY, "rng_bit_generator", is_batch_separable=False),
    **_create_rows(Kind.CONTROL, "scan cond custom_linear_solve"),
    **_create_rows(Kind.CONTROL, "while", total=False),
    **_create_rows(Kind.CALL, "jit remat2", calls="jaxpr"),
    **_create_rows(Kind.CALL, "region closed_call eval_jaxpr custom_jvp_call custom_vjp_call", calls="call_jaxpr"),
    **_create_rows(Kind.FREE, "device_put sharding_constraint reshard layout_constraint", is_pinned=True),
    **_create_rows(Kind.FREE, "optimization_barrier", is_pinned=True),
    **_create_rows(Kind.OTHER, "pure_callback ffi_call", total=False),
    **_create_rows(Kind.OTHER, "io_callback debug_callback debug_print check", pure=False, total=False),
    **_create_rows(Kind.OTHER, "get swap addupdate new_ref freeze", pure=False),
}
