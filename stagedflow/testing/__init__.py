"""absltest support for code that uses or extends stagedflow. Needs the `testing` extra."""

import importlib.util

if importlib.util.find_spec("absl") is None:
    raise ImportError("stagedflow.testing needs absl-py. Run `pip install absl-py`.")

from stagedflow.testing._case import TestCase, tolerance
from stagedflow.testing._conformance import ConformanceTest

__all__ = ["ConformanceTest", "TestCase", "tolerance"]
