"""The custom call that carries a compiled kernel to XLA."""

from collections.abc import Sequence

import jax
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

from stagedflow._compiler.cpu import loader

# XLA runs an executable with fewer flops than this in the calling thread. It counts a loop body once.
MIN_ASYNCHRONOUS_FLOPS = 1000

# Unlike `ffi_call`, it takes operands that differ in how they vary over the devices of a `shard_map`.
_call_p = Primitive("kernel_call")
_call_p.multiple_results = True
_call_p.def_abstract_eval(lambda *operands, kernel, types, aliases: types)
mlir.register_lowering(
    _call_p,
    lambda ctx, *operands, kernel, types, aliases: jax.ffi.ffi_lowering(
        loader.TARGET, operand_output_aliases=dict(aliases)
    )(ctx, *operands, kernel=kernel),
)


def _create_flop_padding() -> jax.Array:
    """Return an array whose computation lifts the executable over `MIN_ASYNCHRONOUS_FLOPS`.

    XLA counts each custom call as -1 flops, hence the margin. It does not constant-fold an iota.
    """
    indices = lax.iota(np.uint16, 2 * MIN_ASYNCHRONOUS_FLOPS)
    return lax.mul(indices, indices)


def bind_call(
    kernel: loader.Kernel,
    operands: Sequence[jax.Array],
    results: Sequence[ShapedArray],
    aliases: Sequence[tuple[int, int]] = (),
) -> list[jax.Array]:
    """XLA owns the scratch memory too: it is one more result. `aliases` pair operands with results in their memory."""
    scratch = ShapedArray((kernel.max_workers * kernel.scratch_bytes,), np.dtype("u1"))
    operands = [*operands, _create_flop_padding()] if kernel.is_asynchronous else operands
    return _call_p.bind(*operands, kernel=kernel.serialize(), types=(*results, scratch), aliases=tuple(aliases))[:-1]
