"""A base class that generates one test for each transformation and platform."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import jax

from stagedflow.testing import _checks
from stagedflow.testing._case import TestCase
from stagedflow.testing._sample import Sample


class ConformanceTest(TestCase):
    """Generates one test per transformation and platform. Subclasses define `operation`, `reference` and `samples`.

    Attributes:
        skip: Maps the name of a check that does not apply, such as `"grad_of_grad"`, to the reason.
    """

    skip: ClassVar[Mapping[str, str]] = {}

    def operation(self, *args: Any) -> Any:
        """Run the operation under test.

        Args:
            *args: One sample, whose arrays may be tracers.
        """
        raise NotImplementedError

    def reference(self, *args: Any) -> Any:
        """Compute the expected result in plain Python.

        Args:
            *args: One sample. Its values are always concrete, so `if` and `while` may depend on them.
        """
        raise NotImplementedError

    def samples(self) -> Sequence[Sequence[object]]:
        """Return tuples of arguments. The checks transform their arrays, and give their functions effects and Refs."""
        raise NotImplementedError

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        check_names = [*_checks.DEVICE_CHECKS, *_checks.LOWERING_CHECKS]
        if unknown := sorted(set(cls.skip).difference(check_names)):
            raise ValueError(f"{cls.__name__}.skip names unknown checks {unknown}. Known: {check_names}")
        if any(getattr(cls, name) is getattr(ConformanceTest, name) for name in ("operation", "reference", "samples")):
            return  # an abstract subclass
        tests = {name: _make_test(name, check, "cpu") for name, check in _checks.LOWERING_CHECKS.items()}
        for platform, (name, check) in itertools.product(("cpu", "gpu", "tpu"), _checks.DEVICE_CHECKS.items()):
            tests[f"{name}_on_{platform}"] = _make_test(name, check, platform)
        for name, test in tests.items():
            test.__name__ = f"test_{name}"
            if not hasattr(cls, test.__name__):
                setattr(cls, test.__name__, test)


def _make_test(name: str, check: _checks.Check, platform: str) -> Callable[[ConformanceTest], None]:
    def test(self: ConformanceTest) -> None:
        if name in self.skip:
            self.skipTest(self.skip[name])
        try:
            devices = jax.local_devices(backend=platform)
        except RuntimeError:
            self.skipTest(f"no {platform.upper()} is present")
        with jax.default_device(devices[0]):
            samples = [Sample.from_arguments(args) for args in self.samples()]
            self.assertNotEmpty(samples, "samples() returned nothing")
            for i, sample in enumerate(samples):
                try:
                    check(_checks.CheckContext(self, self.operation, self.reference, sample, samples, devices))
                except Exception as error:
                    error.add_note(f"in the check {name!r}, on samples()[{i}]")
                    raise

    return test
