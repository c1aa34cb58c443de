"""Convolutions and reductions over windows: a few shifted copies of the operand, or else a view of all windows."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray

from stagedflow._compiler.frontend.library.custom_operations import bind_operation
from stagedflow._compiler.frontend.library.matrices import multiply_add
from stagedflow._compiler.tensor.ir import Shape

Padding = Sequence[tuple[int, int]]

# Up to these sizes, the loops over the window and over the input features are fully unrolled.
_MAX_UNROLLED_WINDOW, _MAX_UNROLLED_FEATURE_PAIRS = 32, 16
_MIN_VECTORIZED_FEATURES = 8


def _pad_operand(x: jax.Array, padding_value: float, padding: Padding, dilation: Shape) -> jax.Array:
    config = [(low, high, step - 1) for (low, high), step in zip(padding, dilation, strict=True)]
    return lax.pad(x, x.dtype.type(padding_value), config) if any(map(any, config)) else x


def _get_spans(shape: Shape, window: Shape, dilation: Shape) -> list[int]:
    """Return the number of indices along each axis at which a window may start."""
    spans = [n - (size - 1) * step for n, size, step in zip(shape, window, dilation, strict=True)]
    if not all(window) or min(spans, default=1) <= 0:
        raise NotImplementedError(f"a window of shape {tuple(window)} on an array of shape {shape}")
    return spans


def _view_windows(x: jax.Array, first_axis: int, window: Shape, strides: Shape, dilation: Shape) -> jax.Array:
    """Replace the axes of `x` from `first_axis` that `window` covers by those of a window and then of its position."""
    axes = range(first_axis, first_axis + len(window))
    spans = _get_spans(x.shape[axes.start : axes.stop], window, dilation)
    positions = (-(-span // stride) for span, stride in zip(spans, strides, strict=True))
    shape = (*x.shape[: axes.start], *window, *positions, *x.shape[axes.stop :])
    source_axes = (*range(axes.start), *axes, *axes, *range(axes.stop, x.ndim))
    steps = (*[1] * axes.start, *dilation, *strides, *[1] * (x.ndim - axes.stop))
    return bind_operation("windows", [x], [ShapedArray(shape, x.dtype)], source_axes=source_axes, steps=steps)[0]


def _get_window_slices(x: jax.Array, window: Shape, strides: Shape, dilation: Shape) -> Iterator[jax.Array]:
    """Yield, for each index in `window`, the slice of `x` that has that element of every window."""
    spans = _get_spans(x.shape, window, dilation)
    for window_index in np.ndindex(*window):
        start = [i * step for i, step in zip(window_index, dilation, strict=True)]
        yield lax.slice(x, start, [first + span for first, span in zip(start, spans, strict=True)], strides)


def _check_dtypes(*dtypes: np.dtype) -> None:
    """Reject low-precision types, which XLA accumulates in higher precision."""
    if len(set(dtypes)) > 1 or dtypes[0].kind not in "iuf" or dtypes[0].itemsize < 4:
        raise NotImplementedError(f"a window over {', '.join(map(str, dtypes))}")


def reduce_window(
    combine: Callable[[jax.Array, jax.Array], jax.Array],
    x: jax.Array,
    *,
    window_dimensions: Shape,
    window_strides: Shape,
    padding: Padding,
    base_dilation: Shape,
    window_dilation: Shape,
) -> jax.Array:
    _check_dtypes(x.dtype)
    low, high = (-np.inf, np.inf) if x.dtype.kind == "f" else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    x = _pad_operand(x, low if combine is lax.max else high if combine is lax.min else 0, padding, base_dilation)
    if math.prod(window_dimensions) > _MAX_UNROLLED_WINDOW:
        reduce = lax.reduce_max if combine is lax.max else lax.reduce_min if combine is lax.min else lax.reduce_sum
        return reduce(_view_windows(x, 0, window_dimensions, window_strides, window_dilation), tuple(range(x.ndim)))
    return functools.reduce(combine, _get_window_slices(x, window_dimensions, window_strides, window_dilation))


def _add_shifted_copies(x: jax.Array, weights: jax.Array, strides: Shape, dilation: Shape) -> jax.Array:
    output_count, input_count, *window = weights.shape
    # The input's features are one more axis of the window.
    slices = _get_window_slices(x, (1, input_count, *window), (1, 1, *strides), (1, 1, *dilation))
    factors = weights.reshape(output_count, input_count * math.prod(window))
    shape = (1, output_count, *[1] * len(window))
    first, *others = ((shifted, lax.index_in_dim(factors, i, 1).reshape(shape)) for i, shifted in enumerate(slices))
    return functools.reduce(lambda total, pair: multiply_add(pair[0], pair[1], total), others, lax.mul(*first))


def _multiply_windows(
    x: jax.Array, weights: jax.Array, strides: Shape, dilation: Shape, feature_groups: int, batch_groups: int
) -> jax.Array:
    """Convolve as one dot, which is vectorized along the last spatial axis and has the groups as a batch axis."""
    output_count, input_count, *window = weights.shape
    batch_size, group_count = len(x) // batch_groups, feature_groups * batch_groups
    leading = (batch_groups, batch_size) if batch_groups > 1 else (batch_size, feature_groups)
    windows = _view_windows(x.reshape(*leading, input_count, *x.shape[2:]), 3, tuple(window), strides, dilation)
    weights, axes = weights.reshape(group_count, -1, input_count, *window), (*range(3, 3 + len(window)), 2)
    total = lax.dot_general(weights, windows, ((axes, axes), ((0,), (0 if batch_groups > 1 else 1,))))
    return jnp.swapaxes(total.reshape(output_count, *total.shape[2:]), 0, 1)


def convolve(
    x: jax.Array,
    weights: jax.Array,
    *,
    window_strides: Shape,
    padding: Padding,
    lhs_dilation: Shape,
    rhs_dilation: Shape,
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    batch_group_count: int,
    precision: object,
    preferred_element_type: np.dtype | None,
    out_sharding: object,
) -> jax.Array:
    _check_dtypes(x.dtype, weights.dtype, np.dtype(preferred_element_type or x.dtype))
    # Transpose to (batch, feature, *spatial) and (output feature, input feature, *spatial).
    x, weights = lax.transpose(x, dimension_numbers.lhs_spec), lax.transpose(weights, dimension_numbers.rhs_spec)
    output_count, input_count, *window = weights.shape
    group_count, (*_, minor_axis) = feature_group_count * batch_group_count, dimension_numbers.out_spec
    if not (x.size and weights.size and window):
        raise NotImplementedError("a convolution with no elements, or with no spatial axis")
    has_contiguous_rows = minor_axis == x.ndim - 1 and window_strides[-1] == 1
    if group_count == 1 and output_count >= _MIN_VECTORIZED_FEATURES and not has_contiguous_rows:
        x = _pad_operand(jnp.moveaxis(x, 1, -1), 0, [(0, 0), *padding, (0, 0)], (1, *lhs_dilation, 1))
        windows = _view_windows(x, 1, tuple(window), window_strides, rhs_dilation)
        weights, axes = jnp.moveaxis(weights, (1, 0), (-2, -1)), (*range(1, 1 + len(window)), windows.ndim - 1)
        total = jnp.moveaxis(lax.dot_general(windows, weights, ((axes, range(len(axes))), ((), ()))), -1, 1)
        return jnp.moveaxis(total, range(x.ndim), dimension_numbers.out_spec)
    x = _pad_operand(x, 0, [(0, 0), (0, 0), *padding], (1, 1, *lhs_dilation))
    is_small = output_count * input_count <= _MAX_UNROLLED_FEATURE_PAIRS
    if group_count == 1 and is_small and input_count * math.prod(window) <= _MAX_UNROLLED_WINDOW:
        total = _add_shifted_copies(x, weights, window_strides, rhs_dilation)
    else:
        total = _multiply_windows(x, weights, window_strides, rhs_dilation, feature_group_count, batch_group_count)
    return jnp.moveaxis(total, range(x.ndim), dimension_numbers.out_spec)
