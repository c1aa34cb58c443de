"""The terms of a single operation in XLA:CPU, and whether it calls a library."""

import math

import jax.numpy as jnp

from stagedflow._compat.avals import get_array_type
from stagedflow._cost import lapack
from stagedflow._cost.model import TermCounts
from stagedflow._cost.operations import DotShape, Operation, Tensor
from stagedflow._ir import array_sizes
from stagedflow._ir.trait_table import CALLBACKS, Kind

_ARITHMETIC_CLASSES = {Kind.CHEAP: "cheap", Kind.MODERATE: "moderate", Kind.EXPENSIVE: "expensive"}
# The real operations in one complex operation.
_COMPLEX_FACTOR = 4
# XLA calls YNNPACK for a float reduction of at least this many elements.
_MIN_LIBRARY_REDUCTION_ELEMENTS = 4096
# Measured: a padding on several axes takes at least this many times as long as one on a single axis.
_BORDER_FACTOR = 4
# Measured: the maximum of a whole array takes this many times as long as its sum.
_FULL_EXTREMUM_FACTOR = 7
# XLA emits a matrix multiplication inline if every dimension is below the first, or each operand has one up to the
# second.
_MIN_LIBRARY_DOT_DIMENSION, _MAX_THIN_DIMENSION = 8, 3
# A loop over a shorter innermost axis than this is not vectorized along that axis.
_MIN_VECTORIZED_LENGTH = 8
# LLVM unrolls an argmax of up to this length, and vectorizes it across the results.
_MAX_UNROLLED_ARGMAX_LENGTH = 16
# YNNPACK computes the columns of a dot's result in tiles of this size.
_DOT_TILE_COLUMNS = 16
# XLA computes a cumulative sum of up to this length in one level of windows.
_MAX_SHORT_CUMULATIVE_LENGTH = 16
_REF_ACCESSES = ("get", "swap", "addupdate", "new_ref", "freeze")
_DIVISIONS = ("div", "sqrt", "rsqrt")
_SORTS = ("sort", "top_k")
_LIBRARY_CALLS = (*lapack.FACTORIZATIONS, *lapack.ITERATIVE_FACTORIZATIONS, *_SORTS, "fft", "conv_general_dilated")


def _get_shape(tensor: Tensor) -> list[int]:
    return [
        size if isinstance(size, int) else array_sizes.SYMBOLIC_DIMENSION_SIZE
        for size in getattr(tensor.aval, "shape", ())
    ]


def _has_dtype(tensor: Tensor, category: type) -> bool:
    return jnp.issubdtype(getattr(tensor.aval, "dtype", bool), category)


def _get_width(operation: Operation) -> tuple[int, int]:
    """Return 32 or 64, the bits of the widest real number in `operation`, and the real operations per element."""
    dtypes = [getattr(tensor.aval, "dtype", None) for tensor in (*operation.operands, *operation.results)]
    is_complex = any(getattr(dtype, "kind", "") == "c" for dtype in dtypes)
    itemsize = max((getattr(dtype, "itemsize", 0) for dtype in dtypes), default=0) // (2 if is_complex else 1)
    return 64 if itemsize > 4 else 32, _COMPLEX_FACTOR if is_complex else 1


def _is_library_dot(shape: DotShape) -> bool:
    rows, depth, columns = shape.rows, shape.depth, shape.columns
    if min(rows, columns) <= 1 or max(rows, depth, columns) < _MIN_LIBRARY_DOT_DIMENSION:
        return False
    return max(min(rows, depth), min(depth, columns)) > _MAX_THIN_DIMENSION


def calls_library(operation: Operation) -> bool:
    """Whether `operation` needs XLA's runtime, so that no enclosing loop can be compiled as one function."""
    if operation.kind is Kind.DOT:
        return _is_library_dot(DotShape.from_operation(operation))
    if operation.name in ("reduce_sum", "reduce_max", "reduce_min"):
        source = operation.operands[0]
        return source.element_count >= _MIN_LIBRARY_REDUCTION_ELEMENTS and _has_dtype(source, jnp.floating)
    return operation.name in (*_LIBRARY_CALLS, *CALLBACKS, "ffi_call")


def _count_dot_terms(dot: Operation) -> TermCounts:
    shape, (bits, factor) = DotShape.from_operation(dot), _get_width(dot)
    multiplies = shape.multiply_count * factor * bits / 32
    (lhs_axes, rhs_axes), _ = dot.eqn.params["dimension_numbers"]
    lhs, rhs = dot.operands
    if _is_library_dot(shape):
        padding = math.ceil(shape.columns / _DOT_TILE_COLUMNS) * _DOT_TILE_COLUMNS / shape.columns
        # The library packs its operands in every call, and transposes those that have the wrong axis innermost.
        is_lhs_transposed = len(_get_shape(lhs)) - 1 not in lhs_axes
        is_rhs_transposed = len(_get_shape(rhs)) - 1 in rhs_axes
        return TermCounts(
            xla_library_dot_call=1,
            xla_library_dot_batches=shape.batch - 1,
            xla_library_dot_multiplies=multiplies * padding,
            xla_library_dot_packed_bytes=rhs.byte_count,
            xla_library_dot_transposed_bytes=lhs.byte_count * is_lhs_transposed + rhs.byte_count * is_rhs_transposed,
        )
    if min(shape.rows, shape.columns) > 1 or max(shape.rows, shape.depth, shape.columns) < _MIN_VECTORIZED_LENGTH:
        return TermCounts(xla_small_dot_multiplies=shape.multiply_count * factor, xla_inline_dot_latency=1)
    # A matrix whose innermost axis is contracted needs a horizontal sum for each result.
    matrix, axes = (lhs, lhs_axes) if shape.rows >= shape.columns else (rhs, rhs_axes)
    is_row_major = len(_get_shape(matrix)) - 1 in axes
    return TermCounts(
        {"xla_gemv_row_multiplies" if is_row_major else "xla_gemv_column_multiplies": multiplies},
        xla_gemv_results=dot.result_element_count * is_row_major,
        xla_inline_dot_latency=1,
    )


def _count_reduction_terms(reduction: Operation) -> TermCounts:
    source = reduction.operands[0]
    if calls_library(reduction):
        is_full_extremum = reduction.name != "reduce_sum" and reduction.result_element_count == 1
        return TermCounts(
            xla_library_reduction_call=1,
            xla_library_reduction_bytes=source.byte_count * (_FULL_EXTREMUM_FACTOR if is_full_extremum else 1),
            xla_reduction_results=reduction.result_element_count,
        )
    if reduction.name in ("argmax", "argmin"):
        is_unrolled = source.element_count <= _MAX_UNROLLED_ARGMAX_LENGTH * reduction.result_element_count
        term = "xla_row_reduction_elements" if is_unrolled else "xla_argmax_elements"
        return TermCounts({term: source.element_count}, xla_reduction_latency=1)
    is_innermost = len(_get_shape(source)) - 1 in reduction.eqn.params.get("axes", ())
    term = "xla_row_reduction_elements" if is_innermost else "xla_column_reduction_elements"
    return TermCounts({term: source.element_count}, xla_reduction_latency=1)


def _count_indexing_terms(operation: Operation) -> TermCounts:
    """Under `vmap`, a dynamic slice with a batched index is a gather, and its update is a scatter."""
    is_read = operation.kind is Kind.READ
    accessed = operation.results[0] if is_read else operation.update
    element_count = operation.batch_size * array_sizes.count_elements(accessed.aval)
    if operation.name in ("dynamic_slice", "dynamic_update_slice"):
        index_count = max((index.batch_size for index in operation.operands[1 if is_read else 2 :]), default=1)
    else:
        index_count = operation.operands[1].batch_size * math.prod(_get_shape(operation.operands[1])[:-1])
    if (
        index_count == 1
        and operation.batch_size == 1
        and _get_shape(accessed)[-1:] == [1] != _get_shape(operation.operands[0])[-1:]
    ):
        return TermCounts(xla_strided_elements=element_count, xla_cheap_latency=1)
    if index_count == 1:
        return TermCounts(xla_move_elements=element_count, xla_cheap_latency=1)
    if is_read:
        return TermCounts(xla_gather_elements=element_count, xla_gather_indices=index_count)
    return TermCounts(xla_scatter_elements=element_count, xla_scatter_indices=index_count)


def _count_move_terms(operation: Operation) -> TermCounts:
    element_count = operation.result_element_count
    if operation.name == "transpose":
        shape = _get_shape(operation.operands[0])
        axes = [axis for axis in operation.eqn.params["permutation"] if shape[axis] > 1]
        if axes and axes[-1] != max(axes):
            return TermCounts(xla_transpose_elements=element_count)
    if operation.name in ("concatenate", "pad", "stack"):  # a fused one branches on the index of each element
        is_border = operation.name == "pad" and sum(any(x) for x in operation.eqn.params["padding_config"]) > 1
        return TermCounts(xla_concatenate_elements=element_count * (_BORDER_FACTOR if is_border else 1))
    return TermCounts(xla_move_elements=element_count)


def _count_library_terms(operation: Operation) -> TermCounts:
    name, element_count = operation.name, operation.operand_element_count
    shape = _get_shape(operation.operands[0]) if operation.operands else []
    counts = TermCounts(xla_library_call=calls_library(operation))
    if name in _SORTS:
        length = shape[operation.eqn.params.get("dimension", -1)]
        counts["xla_sort_comparisons"] = element_count * math.log2(max(length, 2))
    elif name == "bcoo_dot_general":
        dense, ((_, contracting_axes), _) = operation.operands[2], operation.eqn.params["dimension_numbers"]
        column_count = dense.element_count / max(1, math.prod(_get_shape(dense)[axis] for axis in contracting_axes))
        entry_count = array_sizes.count_elements(operation.operands[0].aval)
        counts.add({"xla_gather_indices": entry_count, "xla_scatter_indices": entry_count})
        counts.add({"xla_gather_elements": entry_count, "xla_scatter_elements": entry_count}, column_count)
    elif name == "fft":
        length = math.prod(n for n in operation.eqn.params["fft_lengths"] if isinstance(n, int))
        counts["xla_fft_butterflies"] = max(element_count, operation.result_element_count) * math.log2(max(length, 2))
    elif name == "conv_general_dilated":
        kernel = operation.operands[1]
        channel_count = _get_shape(kernel)[operation.eqn.params["dimension_numbers"].rhs_spec[0]]
        window_size = array_sizes.count_elements(kernel.aval) / max(channel_count, 1)
        counts["xla_convolution_multiplies"] = operation.result_element_count * window_size
        # A batched kernel makes a grouped convolution, for which XLA has only a slow form.
        counts["xla_library_elements"] = operation.result_element_count * window_size * (kernel.batch_size > 1)
    elif name in (*lapack.FACTORIZATIONS, *lapack.ITERATIVE_FACTORIZATIONS):
        matrix = operation.operands[name == "triangular_solve"]
        work = lapack.count_lapack_work(
            name, [operation.batch_size, *_get_shape(matrix)], get_array_type(matrix.aval).dtype
        )
        counts.add(dict(zip(lapack.TERMS, work, strict=True)))
    else:
        counts["xla_library_elements"] = element_count + operation.result_element_count
    return counts


def count_operation_terms(operation: Operation) -> TermCounts:
    """Count the arithmetic of an operation without bodies, and any call of a library."""
    kind, element_count = operation.kind, operation.result_element_count
    if kind is Kind.FREE:
        return TermCounts()
    if kind in _ARITHMETIC_CLASSES:
        (bits, factor), prefix = _get_width(operation), f"xla_{_ARITHMETIC_CLASSES[kind]}"
        counts = TermCounts({f"{prefix}_elements": element_count * factor * bits / 32, f"{prefix}_latency": 1})
        if operation.name in _DIVISIONS and _has_dtype(operation.results[0], jnp.floating):
            counts = TermCounts(xla_divide_elements=counts[f"{prefix}_elements"], xla_divide_latency=1)
        elif operation.name in ("div", "rem") and _has_dtype(operation.results[0], jnp.integer):
            counts = TermCounts(xla_integer_divide=counts[f"{prefix}_elements"], xla_integer_divide_latency=1)
        elif any(_has_dtype(x, jnp.floating) and x.byte_count == 2 * x.element_count for x in operation.results):
            counts["xla_half_elements"] = element_count
        return counts
    if kind is Kind.MOVE:
        return _count_move_terms(operation)
    if kind is Kind.DOT:
        return _count_dot_terms(operation)
    if kind is Kind.REDUCTION:
        return _count_reduction_terms(operation)
    if kind in (Kind.READ, Kind.WRITE):
        return _count_indexing_terms(operation)
    if kind is Kind.RANDOM:
        return TermCounts(xla_random_elements=element_count, xla_random_latency=1)
    if kind is Kind.CUMULATIVE:
        is_short = _get_shape(operation.operands[0])[operation.eqn.params["axis"]] <= _MAX_SHORT_CUMULATIVE_LENGTH
        term = "xla_short_cumulative_elements" if is_short else "xla_cumulative_elements"
        return TermCounts({term: element_count}, xla_reduction_latency=1)
    if operation.name in CALLBACKS:
        return TermCounts(xla_callback=operation.batch_size)
    if operation.name in _REF_ACCESSES:
        accessed = operation.operands[1:2] if operation.name == "addupdate" else operation.results
        return TermCounts(xla_move_elements=sum(tensor.element_count for tensor in accessed), xla_cheap_latency=1)
    return _count_library_terms(operation)
