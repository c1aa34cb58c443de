"""`python -m tests.planted` shows that every planted fault is found. These are the quick ones."""

import itertools

import pytest

from tests.planted import FAULTS, iterate_relevant_cases, plant_fault

pytestmark = pytest.mark.any_jax


@pytest.mark.parametrize("name", FAULTS)
def test_the_patched_function_exists(name):
    with FAULTS[name].patch():
        assert next(iterate_relevant_cases(name))


@pytest.mark.parametrize(
    "name", ["kernel: inactive lanes store", "rounding: LLVM may contract", "cache: attributes never change"]
)
def test_a_fuzzer_finds_the_fault(name):
    with plant_fault(name):
        verdicts = (FAULTS[name].fuzzer.check(case) for _, case in itertools.islice(iterate_relevant_cases(name), 100))
        assert any(verdict.kind == "wrong value" for verdict in verdicts)
