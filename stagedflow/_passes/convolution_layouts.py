"""Gives a convolution in XLA's loop the only layout for which XLA:CPU calls its library there.

XLA makes this change itself, but only outside loops and branches.
"""

from collections.abc import Sequence

import numpy as np
from jax import Array, lax

from stagedflow._compat import jaxprs
from stagedflow._compat.jaxprs import Eqn
from stagedflow._ir import traits

NAME = "convolution_layouts"


def _get_channels_last_numbers(rank: int) -> lax.ConvDimensionNumbers:
    features_last = (0, rank - 1, *range(1, rank - 1))
    return lax.ConvDimensionNumbers(features_last, (rank - 1, rank - 2, *range(rank - 2)), features_last)


def has_slow_layout(eqn: Eqn) -> bool:
    if traits.get_name(eqn) != "conv_general_dilated" or not traits.is_rewritable(eqn, exactly=True):
        return False
    numbers = eqn.params["dimension_numbers"]
    return numbers != _get_channels_last_numbers(len(numbers.lhs_spec))


def convolve_channels_last(eqn: Eqn, inputs: Sequence[Array]) -> list[Array]:
    def move_axes(x: Array, source: Sequence[int], destination: Sequence[int]) -> Array:
        return lax.transpose(x, [source[i] for i in np.argsort(destination).tolist()])

    old, new = eqn.params["dimension_numbers"], _get_channels_last_numbers(inputs[0].ndim)
    operands = list(map(move_axes, inputs, old, new))
    (result,) = jaxprs.run_eqn(eqn.replace(params={**eqn.params, "dimension_numbers": new}), operands)
    return [move_axes(result, new.out_spec, old.out_spec)]
