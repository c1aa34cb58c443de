"""Entries of our own in JAX's persistent compilation cache, if the user has enabled it."""

import jax
from jax._src.compilation_cache import _get_cache


def read_entry(key: str, device: jax.Device) -> bytes | None:
    cache = _get_cache(device.client)
    return None if cache is None else cache.get(key)


def write_entry(key: str, device: jax.Device, value: bytes) -> None:
    if (cache := _get_cache(device.client)) is not None:
        cache.put(key, value)
