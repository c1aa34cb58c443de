"""`install`: stagedflow's rules, passes and kernels for every `jax.lax` loop and branch in the process."""

import contextlib
import threading

import jax
import numpy as np
from jax import lax

from stagedflow._compat import version
from stagedflow._rules import installed

_lock = threading.RLock()
_exit_stack = contextlib.ExitStack()


def install() -> None:
    """Apply stagedflow's rules, passes and kernels to every `jax.lax` loop and branch in the process.

    It also affects code that was imported or traced earlier. It does not replace lax's functions, and is idempotent.

    Raises:
        RuntimeError: If the JAX version is incompatible. Nothing is installed in that case.
    """
    with _lock:
        if installed.is_installed.get_global():
            return
        try:
            _exit_stack.enter_context(installed.register_rules())
            installed.is_installed.set_global(True)
            if not version.is_tested():
                _run_smoke_test()
        except Exception as error:
            uninstall()
            raise RuntimeError(
                f"stagedflow.install: JAX {jax.__version__} has changed what this relies on, so nothing was installed. "
                "Use `stagedflow.optimize`, or upgrade stagedflow."
            ) from error


def uninstall() -> None:
    """Restore JAX's own rules. Executables that are already compiled and still referenced are unaffected."""
    with _lock:
        installed.is_installed.set_global(False)
        _exit_stack.close()


def _run_smoke_test() -> None:
    """Run one program that exercises every replaced rule."""

    def compute_power(x: jax.Array) -> jax.Array:
        product = lax.while_loop(lambda v: v < 7, lambda v: v * lax.cond(x > 0, lambda: x, lambda: -x), np.float32(1))
        return lax.scan(lambda total, _: (total + product, None), jax.numpy.float32(0), length=2)[0]

    for f in (compute_power, jax.checkpoint(compute_power)):
        with jax.ensure_compile_time_eval():
            gradients = jax.jit(jax.vmap(jax.grad(f)))(np.array([2, -3], np.float32))
        np.testing.assert_allclose(gradients, [24, -12], rtol=1e-5)


def load_ipython_extension(ipython: object) -> None:
    """Call `install()`. IPython calls this for `%load_ext stagedflow`.

    Args:
        ipython: The shell, which is not used.
    """
    install()


def unload_ipython_extension(ipython: object) -> None:
    """Call `uninstall()`. IPython calls this for `%unload_ext stagedflow`.

    Args:
        ipython: The shell, which is not used.
    """
    uninstall()
