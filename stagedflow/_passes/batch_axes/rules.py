"""For each primitive, which axes of its operands and results correspond. It mixes the elements along all other axes."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax

from stagedflow._compat.avals import get_array_type
from stagedflow._compat.jaxprs import Eqn
from stagedflow._ir import array_sizes, traits
from stagedflow._ir.trait_table import Kind


class AxisGroup(NamedTuple):
    """Index `i` of each result's axis depends only on index `i` of each operand's axis. None stands for no axis.

    If no result has an axis, the results are sums over the operands' axes.
    """

    operands: Sequence[int | None]
    results: Sequence[int | None]


Groups = Iterable[AxisGroup]


def _get_shape(eqn: Eqn, index: int = 0) -> tuple[int, ...]:
    return get_array_type(eqn.invars[index]).shape


def _get_result_shape(eqn: Eqn) -> tuple[int, ...]:
    return get_array_type(eqn.outvars[0]).shape


def _get_other_axes(rank: int, axes: Iterable[int]) -> list[int]:
    return sorted(set(range(rank)).difference(axes))


def _align_axes(eqn: Eqn, axes: Iterable[int]) -> Groups:
    """Each of `axes` is the same axis of every operand and result but the scalars."""
    get_axes = lambda atoms, axis: [axis if atom.aval.shape else None for atom in atoms]
    return (AxisGroup(get_axes(eqn.invars, axis), get_axes(eqn.outvars, axis)) for axis in axes)


def _pair_axes(eqn: Eqn, operand_axes: Iterable[int], result_axes: Iterable[int | None]) -> Groups:
    """Every operand has the axes of the first, and every result those of the first."""
    pairs = zip(operand_axes, result_axes, strict=True)
    return [AxisGroup([a] * len(eqn.invars), [b] * len(eqn.outvars)) for a, b in pairs]


def _group_elementwise(eqn: Eqn) -> Iterator[AxisGroup]:
    shape, shapes = _get_result_shape(eqn), [get_array_type(atom).shape for atom in eqn.invars]
    if all(len(operand_shape) in (0, len(shape)) for operand_shape in shapes):
        for axis, size in enumerate(shape):
            yield AxisGroup(
                [axis if operand_shape and operand_shape[axis] == size else None for operand_shape in shapes],
                [axis] * len(eqn.outvars),
            )


def _group_broadcast(eqn: Eqn) -> Groups:
    shape = _get_result_shape(eqn)
    sources = {
        axis: i for i, axis in enumerate(eqn.params["broadcast_dimensions"]) if _get_shape(eqn)[i] == shape[axis]
    }
    return [AxisGroup([sources.get(axis)], [axis]) for axis in range(len(shape))]


def _group_reshape(eqn: Eqn) -> Groups:
    """An axis is kept if its size and the number of elements before it are."""
    index_axes = lambda shape: {(math.prod(shape[:axis]), size): axis for axis, size in enumerate(shape) if size > 1}
    old, new = index_axes(_get_shape(eqn)), index_axes(_get_result_shape(eqn))
    kept = old.keys() & new.keys() if eqn.params.get("dimensions") is None else ()
    return [AxisGroup([old[key]], [new[key]]) for key in kept]


def _group_remaining_axes(eqn: Eqn, removed: Iterable[int]) -> Groups:
    kept = _get_other_axes(len(_get_shape(eqn)), removed)
    return _pair_axes(eqn, kept, range(len(kept)))


def _group_sum(eqn: Eqn) -> Groups:
    axes = eqn.params["axes"]
    return [*_group_remaining_axes(eqn, axes), *_pair_axes(eqn, axes, [None] * len(axes))]


def _group_other_axes(eqn: Eqn, axes: Iterable[int]) -> Groups:
    return _align_axes(eqn, _get_other_axes(len(_get_shape(eqn)), axes))


def _group_whole_axes(eqn: Eqn) -> Groups:
    """A slice of a whole axis starts at 0, whatever its start index is."""
    shapes = [shape for atom in (*eqn.invars, *eqn.outvars) if (shape := get_array_type(atom).shape)]
    return _align_axes(eqn, (axis for axis, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) == 1))


def _group_dot(eqn: Eqn) -> Groups:
    (lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch) = eqn.params["dimension_numbers"]
    operands = [
        *zip(lhs_batch, rhs_batch, strict=True),
        *((axis, None) for axis in _get_other_axes(len(_get_shape(eqn, 0)), (*lhs_batch, *lhs_contracting))),
        *((None, axis) for axis in _get_other_axes(len(_get_shape(eqn, 1)), (*rhs_batch, *rhs_contracting))),
    ]
    summed = (AxisGroup(axes, [None]) for axes in zip(lhs_contracting, rhs_contracting, strict=True))
    return [*(AxisGroup(axes, [i]) for i, axes in enumerate(operands)), *summed]


def _match_window_axes(eqn: Eqn, windows: Sequence[int]) -> Iterator[tuple[int | None, int | None, int]]:
    """Yield the axes of the operand, the indices and the `windows` of a gather or scatter that correspond."""
    window_axes, collapsed, indexed, operand_batch, indices_batch = eqn.params["dimension_numbers"]
    batched = dict(zip(indices_batch, operand_batch, strict=True))
    for indices_axis, axis in enumerate(_get_other_axes(len(windows), window_axes)):
        yield batched.get(indices_axis), indices_axis, axis
    shape = _get_shape(eqn)
    for operand_axis, axis in zip(_get_other_axes(len(shape), (*collapsed, *operand_batch)), window_axes, strict=True):
        if operand_axis not in indexed and windows[axis] == shape[operand_axis]:
            yield operand_axis, None, axis


def _group_gather(eqn: Eqn) -> Groups:
    return [AxisGroup([a, b], [c]) for a, b, c in _match_window_axes(eqn, _get_result_shape(eqn))]


def _group_scatter(eqn: Eqn) -> Groups:
    """Updates along an axis that the operand lacks may collide in one element."""
    return [AxisGroup([a, b, c], [a]) for a, b, c in _match_window_axes(eqn, _get_shape(eqn, 2)) if a is not None]


def _group_leading_axes(eqn: Eqn, count: int) -> Groups:
    return _align_axes(eqn, range(count))


def _group_common_leading_axes(eqn: Eqn) -> Groups:
    return _group_leading_axes(eqn, min(len(_get_shape(eqn)), len(_get_result_shape(eqn))))


def _group_tile(eqn: Eqn) -> Groups:
    reps = eqn.params["reps"]
    return _align_axes(eqn, (i for i, n in enumerate(reps) if n == 1)) if len(reps) == len(_get_shape(eqn)) else ()


def _group_convolution(eqn: Eqn) -> Groups:
    """The gradient of the weights has the batch as its input features, over which it sums."""
    lhs, rhs, result = eqn.params["dimension_numbers"]
    if eqn.params["batch_group_count"] > 1:
        return ()
    summed = [AxisGroup([lhs[1], rhs[1]], [None])] * (eqn.params["feature_group_count"] == 1)
    return [AxisGroup([lhs[0], None], [result[0]]), *summed]


def _group_windows(eqn: Eqn) -> Groups:
    factors = [eqn.params[name] for name in ("window_dimensions", "window_strides", "base_dilation", "window_dilation")]
    is_kept = lambda axis: all(sizes[axis] == 1 for sizes in factors) and not any(eqn.params["padding"][axis])
    return _align_axes(eqn, filter(is_kept, range(len(_get_shape(eqn)))))


def has_counter_based_draws(eqn: Eqn) -> bool:
    """Whether each element that `eqn` draws is the Threefry hash of its own flat index, which has 32 bits."""
    with eqn.ctx.manager:
        is_partitionable = jax.config.jax_threefry_partitionable
    is_threefry = str(get_array_type(eqn.invars[0]).dtype) == "key<fry>"
    return is_partitionable and is_threefry and len(eqn.outvars) == 1 and math.prod(eqn.params["shape"]) < 2**32


def _group_draw(eqn: Eqn) -> Groups:
    key_rank = len(_get_shape(eqn))
    drawn = range(key_rank, len(_get_result_shape(eqn))) if has_counter_based_draws(eqn) else ()
    return [*_group_leading_axes(eqn, key_rank), *(AxisGroup([None], [axis]) for axis in drawn)]


def _group_generated(eqn: Eqn) -> Groups:
    return [AxisGroup([], [axis]) for axis in range(len(_get_result_shape(eqn)))]


_RULES_BY_PRIMITIVES: dict[str, Callable[[Eqn], Groups]] = {
    "copy stop_gradient name threefry2x32 random_fold_in random_seed random_clone": _group_elementwise,
    "broadcast_in_dim": _group_broadcast,
    "iota undefined": _group_generated,
    "reshape": _group_reshape,
    "squeeze": lambda eqn: _group_remaining_axes(eqn, eqn.params["dimensions"]),
    "transpose": lambda eqn: _pair_axes(eqn, eqn.params["permutation"], range(len(_get_shape(eqn)))),
    "stack": lambda eqn: _pair_axes(
        eqn, range(len(_get_shape(eqn))), _get_other_axes(len(_get_result_shape(eqn)), [eqn.params["axis"]])
    ),
    "unstack": lambda eqn: _group_remaining_axes(eqn, [eqn.params["axis"]]),
    "rev": lambda eqn: _group_other_axes(eqn, eqn.params["dimensions"]),
    "concatenate sort": lambda eqn: _group_other_axes(eqn, [eqn.params["dimension"]]),
    "split cumsum cumprod cummax cummin cumlogsumexp": lambda eqn: _group_other_axes(eqn, [eqn.params["axis"]]),
    "top_k": lambda eqn: _group_other_axes(eqn, [eqn.params["axis"]]),
    "pad": lambda eqn: _group_other_axes(
        eqn, (i for i, config in enumerate(eqn.params["padding_config"]) if any(config))
    ),
    "slice dynamic_slice dynamic_update_slice": _group_whole_axes,
    "reduce_sum": _group_sum,
    "reduce_prod reduce_max reduce_min reduce_and reduce_or reduce_xor argmax argmin": lambda eqn: (
        _group_remaining_axes(eqn, eqn.params["axes"])
    ),
    "dot_general": _group_dot,
    "gather": _group_gather,
    "scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max": _group_scatter,
    "bitcast_convert_type random_wrap random_unwrap": _group_common_leading_axes,
    "random_bits random_split": _group_draw,
    "cholesky lu triangular_solve qr eigh svd": lambda eqn: _group_leading_axes(eqn, len(_get_shape(eqn)) - 2),
    "lu_pivots_to_permutation": lambda eqn: _group_leading_axes(eqn, len(_get_shape(eqn)) - 1),
    "fft": lambda eqn: _group_leading_axes(eqn, len(_get_shape(eqn)) - len(eqn.params["fft_lengths"])),
    "tile": _group_tile,
    "conv_general_dilated": _group_convolution,
    "reduce_window_sum reduce_window_max reduce_window_min": _group_windows,
}
_RULES = {name: rule for names, rule in _RULES_BY_PRIMITIVES.items() for name in names.split()}


def group_axes(eqn: Eqn) -> list[AxisGroup]:
    """The groups of an equation that is not control flow. An unknown primitive has none."""
    is_elementwise = traits.get_kind(eqn) in array_sizes.ELEMENTWISE_KINDS
    rule = _group_elementwise if is_elementwise else _RULES.get(traits.get_name(eqn))
    return list(rule(eqn)) if rule and traits.get_kind(eqn) is not Kind.OTHER else []
