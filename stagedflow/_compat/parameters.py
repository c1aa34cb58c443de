"""The parameters that JAX's primitives have in the supported releases.

Any other parameter may change what an equation means, so such an equation is left unchanged for JAX and XLA.
"""

from collections.abc import Iterable

from stagedflow._compat.jaxprs import Eqn, Primitive
from stagedflow._compat.primitives import get_jax_name

_WINDOW_PARAMETERS = "base_dilation padding window_dilation window_dimensions window_strides"

# The primitives of `_ir.trait_table` that are not listed have no parameters.
_PARAMETERS_BY_PRIMITIVES = {
    # Shapes
    "broadcast_in_dim": "broadcast_dimensions shape sharding",
    "reshape": "dimensions new_sizes sharding",
    "squeeze rev": "dimensions",
    "transpose": "permutation",
    "slice": "limit_indices start_indices strides",
    "pad": "padding_config",
    "concatenate": "dimension",
    "split": "axis sizes",
    "stack unstack": "axis",
    "tile": "reps",
    "iota": "dimension dtype shape sharding",
    "empty": "dtype out_sharding shape",
    "empty2": "dtype memory_space",
    "dim_as_value": "dim",
    # Elementwise operations
    "sqrt rsqrt cbrt exp exp2 expm1 log log2 log1p logistic tanh sin cos tan erfc": "accuracy",
    "mul": "out_dtype",
    "integer_pow": "y",
    "round": "rounding_method",
    "conj": "input_dtype",
    "polynomial": "unroll",
    "convert_element_type": "new_dtype sharding weak_type",
    "bitcast_convert_type": "new_dtype",
    "reduce_precision": "exponent_bits mantissa_bits",
    # Reductions
    "reduce_sum reduce_max reduce_min": "axes out_sharding",
    "reduce_prod reduce_and reduce_or reduce_xor": "axes",
    "argmax argmin": "axes index_dtype",
    "cumsum cumprod cummax cummin cumlogsumexp": "axis reverse",
    "reduce": "computation dimensions jaxpr",
    "reduce_window": f"{_WINDOW_PARAMETERS} consts jaxpr",
    "reduce_window_sum reduce_window_max reduce_window_min": _WINDOW_PARAMETERS,
    "select_and_gather_add": f"{_WINDOW_PARAMETERS} select_prim",
    "select_and_scatter_add": "padding select_prim window_dimensions window_strides",
    "dot_general": "dimension_numbers out_sharding precision preferred_element_type",
    "conv_general_dilated": """
        batch_group_count dimension_numbers feature_group_count lhs_dilation out_sharding padding precision
        preferred_element_type rhs_dilation window_strides""",
    # Indexing and sorting
    "dynamic_slice": "slice_sizes",
    "gather": "dimension_numbers fill_value indices_are_sorted mode out_sharding slice_sizes unique_indices",
    "scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max": """
        dimension_numbers indices_are_sorted mode out_sharding unique_indices update_consts update_jaxpr""",
    "sort": "dimension is_stable num_keys",
    "top_k": "axis is_stable k",
    # Random numbers
    "random_wrap random_seed": "impl",
    "random_split iota_2x32_shape": "out_sharding shape",
    "random_bits": "bit_width num_streams out_sharding shape",
    "raw_bits": "shape",
    "random_gamma": "log_space out_sharding",
    "random_poisson": "dtype out_sharding",
    "rng_bit_generator": "algorithm dtype out_sharding shape",
    # Linear algebra
    "bcoo_dot_general": "dimension_numbers lhs_spinfo preferred_element_type",
    "bcoo_transpose": "permutation spinfo",
    "fft": "fft_lengths fft_type",
    "triangular_solve": "conjugate_a left_side lower transpose_a unit_diagonal",
    "lu_pivots_to_permutation": "permutation_size",
    "qr": "full_matrices pivoting use_magma",
    "geqp3": "use_magma",
    "ormqr": "left transpose",
    "tridiagonal": "lower",
    "tridiagonal_solve": "perturb_singular",
    "svd": "algorithm compute_uv full_matrices subset_by_index",
    "eig": "compute_left_eigenvectors compute_right_eigenvectors enable_eigvec_derivs implementation",
    "eigh": "algorithm lower sort_eigenvalues subset_by_index",
    "schur": "compute_schur_vectors select_callable sort_eig_vals",
    # Control flow and calls
    "scan": "ft_in ft_out jaxpr length num_carry num_consts reverse unroll",
    "while": "body_jaxpr body_nconsts cond_jaxpr cond_nconsts",
    "cond": "branches branches_platforms",
    "platform_index": "platforms",
    "custom_linear_solve": "const_lengths jaxprs",
    "jit": """
        compiler_options_kvs ctx_mesh donated_invars in_layouts in_shardings inline jaxpr keep_unused name out_layouts
        out_shardings""",
    "remat2": "differentiated jaxpr policy prevent_cse",
    "name": "name",
    "closed_call eval_jaxpr": "call_jaxpr name",
    "custom_jvp_call": "call_jaxpr jvp_jaxpr_fun num_consts symbolic_zeros",
    "custom_vjp_call": "bwd call_jaxpr fwd_jaxpr_thunk num_consts out_trees symbolic_zeros",
    "call_hi_primitive": "_prim",
    # Placement
    "pvary": "axes",
    "device_put": "copy_semantics devices srcs",
    "sharding_constraint": "context_mesh layout sharding unconstrained_dims",
    "reshard": "concrete_mesh dst_sharding reduction_order",
    "layout_constraint": "layout",
    # Callbacks and Refs
    "pure_callback": "callback result_avals sharding vmap_method",
    "io_callback": "callback ordered result_avals sharding",
    "ffi_call": """
        attributes custom_call_api_version has_side_effect input_layouts input_output_aliases legacy_backend_config
        output_layouts result_avals target_name vmap_method""",
    "debug_callback": "callback effect partitioned",
    "debug_print": "fmt has_placeholders in_tree logging_record np_printoptions ordered partitioned static_args",
    "check": "debug err_tree",
    "get swap addupdate": "tree",
    "new_ref": "kind memory_space pin",
}
_PARAMETERS = {
    name: frozenset(parameters.split())
    for names, parameters in _PARAMETERS_BY_PRIMITIVES.items()
    for name in names.split()
}


def find_unknown_parameters(primitive: Primitive, parameters: Iterable[str]) -> set[str]:
    """Return those of `parameters` that one of JAX's primitives is not known to have. Other primitives have none."""
    if (name := get_jax_name(primitive)) is None:
        return set()
    unknown = set(parameters).difference(_PARAMETERS.get(name, ()))
    return unknown - {"options"} if hasattr(primitive, "original") else unknown  # a proxy primitive adds it


def has_known_parameters(eqn: Eqn) -> bool:
    return not (eqn.params and find_unknown_parameters(eqn.primitive, eqn.params))
