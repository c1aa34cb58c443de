"""A test case with assertions on trees, traces and compilations."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax.typing import ArrayLike, DTypeLike

from stagedflow._staging import outputs
from stagedflow._staging.arrays import split
from stagedflow._staging.names import get_leaf_names
from stagedflow._staging.trace import TRACE_EVENT
from stagedflow.tree._match import format_bullets

_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"


def tolerance(dtype: DTypeLike, platform: str | None = None) -> float:
    """Return the default tolerance for rounding error, relative to the largest value.

    Args:
        dtype: The dtype of the values. The tolerance of an exact dtype is 0.
        platform: "cpu", "gpu" or "tpu". It defaults to the platform of the default device.

    Returns:
        The relative tolerance.
    """
    if not jnp.issubdtype(dtype, jnp.inexact):
        return 0.0
    info = jnp.finfo(dtype)
    if info.bits == 32:
        # Accelerators multiply float32 matrices with fewer bits by default.
        return {"cpu": 1e-4, "tpu": 2e-2}.get(platform or get_current_platform(), 5e-3)
    return 1e-10 if info.bits == 64 else 8 * float(info.eps)


def get_current_platform() -> str:
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.default_backend() if device is None else getattr(device, "platform", device)


def _to_numpy(leaf: ArrayLike) -> np.ndarray:
    if jnp.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    array = np.asarray(leaf)
    if array.dtype == jax.dtypes.float0:
        return np.zeros(array.shape)
    return array.astype(np.float64) if jnp.issubdtype(array.dtype, jnp.floating) else array


class TestCase(parameterized.TestCase):
    """A `parameterized.TestCase` with assertions on pytrees, trace counts and compilation counts."""

    def assertTreesClose(
        self,
        actual: object,
        expected: object,
        *,
        rtol: float | None = None,
        atol: float | None = None,
        check_dtypes: bool = True,
    ) -> None:
        """Assert that two pytrees have the same structure and types, and close values. Failures list each leaf's path.

        NaN equals NaN, and a list matches a tuple.

        Args:
            actual: The pytree to check.
            expected: The reference pytree.
            rtol: The relative tolerance. It defaults to `tolerance(dtype)`.
            atol: The absolute tolerance. It defaults to `tolerance(dtype)` times the leaf's largest magnitude, or 1.
            check_dtypes: Whether the dtypes must be equal.
        """
        (expected_leaves, tree), (actual_leaves, actual_tree) = split(expected), split(actual)
        expected_types, actual_types = outputs.typed(expected_leaves, tree), outputs.typed(actual_leaves, actual_tree)
        are_compatible = lambda a, b: a.shape == b.shape and (a.dtype == b.dtype or not check_dtypes)
        if differences := expected_types.find_differences(actual_types, are_compatible):
            self.fail(
                f"the trees differ:\n{format_bullets(differences, lambda difference: difference.describe('tree'))}"
            )
        problems = []
        for name, leaf, index in zip(
            get_leaf_names(tree, "tree"), expected_leaves, expected_types.match(actual_types).indices, strict=True
        ):
            a, b = _to_numpy(actual_leaves[index]), _to_numpy(leaf)  # type: ignore[index]
            default_tolerance = tolerance(jax.typeof(leaf).dtype)
            if b.dtype.kind in "fc" or rtol or atol:
                scale = np.abs(b[np.isfinite(b)]).max(initial=1)
                limits = (
                    default_tolerance if rtol is None else rtol,
                    default_tolerance * scale if atol is None else atol,
                )
                is_close = np.isclose(a, b, *limits, equal_nan=True)
            else:
                is_close = a == b
            if not is_close.all():
                location = tuple(int(i) for i in np.argwhere(~is_close)[0])
                counts = f"{np.sum(~is_close)} of {is_close.size} values differ"
                problems.append(
                    f"{name}: {counts}; at {list(location)}, {b[location]} (expected) but {a[location]} (actual)"
                )
        if problems:
            self.fail(f"the trees differ:\n{format_bullets(problems)}")

    def assertTreesEqual(self, actual: object, expected: object, *, check_dtypes: bool = True) -> None:
        """Assert what `assertTreesClose` does, with zero tolerance.

        Args:
            actual: The pytree to check.
            expected: The reference pytree.
            check_dtypes: Whether the dtypes must be equal.
        """
        self.assertTreesClose(actual, expected, rtol=0, atol=0, check_dtypes=check_dtypes)

    def assertCompiles(self, count: int | None = None, *, at_most: int | None = None) -> AbstractContextManager[None]:
        """Return a context manager that asserts how many programs XLA compiles inside it.

        Args:
            count: The exact number of compilations.
            at_most: The maximum number of compilations, as an alternative to `count`.
        """
        return self._assert_event_count("compilations", _COMPILE_EVENT, count, at_most)

    def assertTraces(self, count: int | None = None, *, at_most: int | None = None) -> AbstractContextManager[None]:
        """Return a context manager that asserts how many user functions stagedflow traces inside it.

        Args:
            count: The exact number of traces.
            at_most: The maximum number of traces, as an alternative to `count`.
        """
        return self._assert_event_count("traces", TRACE_EVENT, count, at_most)

    @contextmanager
    def _assert_event_count(
        self, description: str, event_name: str, count: int | None, at_most: int | None
    ) -> Iterator[None]:
        if (count is None) == (at_most is None):
            raise TypeError("give either `count` or `at_most`")
        matches: list[bool] = []

        def listener(event: str, duration_secs: float, **details: object) -> None:
            matches.append(event == event_name)

        jax.monitoring.register_event_duration_secs_listener(listener)
        try:
            yield
        finally:
            jax.monitoring.unregister_event_duration_listener(listener)
        if at_most is None:
            self.assertEqual(sum(matches), count, f"expected {count} {description}, but there were {sum(matches)}")
        else:
            self.assertLessEqual(
                sum(matches), at_most, f"expected at most {at_most} {description}, but there were {sum(matches)}"
            )
