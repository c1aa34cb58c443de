"""Every public function and class documents all of its arguments."""

import inspect
import re

import pytest

import stagedflow
from stagedflow import extend, testing, tree

# JAX's classes, and classes that users receive but never construct.
EXEMPT = {"Eqn", "Jaxpr", "Batch", "Definition", "Report", "Target", "TestCase", "ConformanceTest"}
PUBLIC_CALLABLES = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (stagedflow, tree, testing, extend, extend.jaxprs, extend.trees, extend.values)
    for name in module.__all__
    if callable(getattr(module, name)) and name not in EXEMPT
}


@pytest.mark.parametrize("name", PUBLIC_CALLABLES)
def test_every_argument_is_documented(name):
    value = PUBLIC_CALLABLES[name]
    docstring = inspect.getdoc(value)
    assert docstring
    section = re.search(r"^Args:\n((?: +.*\n?)+)", docstring, re.MULTILINE)
    documented = re.findall(r"^    \*{0,2}(\w+): \S", section[1], re.MULTILINE) if section else []
    assert documented == list(inspect.signature(value).parameters)
