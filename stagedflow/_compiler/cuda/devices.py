"""The GPUs of this process, and running a program on one while another is being lowered."""

import concurrent.futures
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax

from stagedflow._ir.region import plain

T = TypeVar("T")


def list_devices() -> list[jax.Device]:
    """There are none where a program is only compiled, for a GPU on another machine."""
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return []


def select_used_device(devices: Sequence[jax.Device]) -> jax.Device:
    """XLA preallocates most of a GPU's memory on its first use, so prefer one that the program uses anyway."""
    count_used_bytes = lambda device: (device.memory_stats() or {}).get("peak_bytes_in_use", 0)
    return max(devices, key=lambda device: (count_used_bytes(device) > 0, device == jax.config.jax_default_device))


def call_in_thread(function: Callable[[], T]) -> T:
    """Call `function` with plain JAX, and without the trace and the scoped settings of the calling thread.

    An executor would refuse the task once the main thread has returned.
    """
    outcome, has_64_bits = concurrent.futures.Future[T](), jax.enable_x64.value

    def run() -> None:
        try:
            with (
                plain(),
                jax.enable_x64(has_64_bits),
                jax.transfer_guard("allow"),
                jax.debug_nans(False),
                jax.debug_infs(False),
            ):
                outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run).start()
    return outcome.result()
