"""The Threefry-2x32 hash of 20 rounds (Salmon et al., 2011), from which JAX's default keys draw."""

import math

import jax
import numpy as np
from jax import lax

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)


def create_counters(*, shape: tuple[int, ...], **params: object) -> list[jax.Array]:
    """Return the high and the low half of each element's flat index. An array in a kernel has under 2^31 elements."""
    return [lax.full(shape, 0, np.uint32), lax.iota(np.uint32, math.prod(shape)).reshape(shape)]


def compute_threefry(first_key: jax.Array, second_key: jax.Array, low: jax.Array, high: jax.Array) -> list[jax.Array]:
    keys = first_key, second_key, lax.bitwise_xor(lax.bitwise_xor(first_key, second_key), _PARITY)
    low, high = lax.add(low, first_key), lax.add(high, second_key)
    for round_index in range(20):
        rotation = np.uint32(_ROTATIONS[round_index % 8])
        low = lax.add(low, high)
        rotated = lax.bitwise_or(
            lax.shift_left(high, rotation), lax.shift_right_logical(high, np.uint32(32) - rotation)
        )
        high = lax.bitwise_xor(rotated, low)
        if round_index % 4 == 3:
            injection = round_index // 4 + 1
            low, high = (
                lax.add(low, keys[injection % 3]),
                lax.add(high, lax.add(keys[(injection + 1) % 3], np.uint32(injection))),
            )
    return [low, high]
