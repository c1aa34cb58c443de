"""A fixed sample of random programs. `python -m tests.differential` runs any number of them."""

import jax
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

from stagedflow._compat import primitives
from stagedflow._ir import trait_table, traits
from tests import campaign
from tests.differential import flows, fuzzer, generator, histories, layers
from tests.differential.operations import OPERATIONS
from tests.differential.programs import Apply, Block, Case, Layer, iterate_statements
from tests.fuzz.drawing import DTYPES
from tests.ir.primitive_cases import NOT_SWEPT


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.any_jax] * (seed >= 12)) for seed in range(36)])
def test_a_random_program(seed):
    verdict = fuzzer.check(generator.generate(seed))
    assert not verdict.is_fault and verdict.kind != "no reference", verdict


@pytest.mark.parametrize("seed", range(10))
def test_a_random_call_history(seed):
    assert (verdict := fuzzer.check(histories.History(seed))).kind == "agrees with Python", verdict


def _iterate_primitive_names(jaxpr):
    for eqn in jaxpr.eqns:
        yield from (eqn.primitive.name, traits.get_name(eqn))
        for body in jaxprs_in_params(eqn.params):
            yield from _iterate_primitive_names(body)


def _trace_operation(name):
    kinds, result = OPERATIONS[name].signature.split(">")
    args = tuple(kind if kind == "g" else f"{kind}0" for kind in kinds)
    statement = Apply(name, args[0] if result == "=" else f"{result}0", args)
    case = Case((statement,), (statement.result,), extra_type=("float32", (4, 4)))
    return jax.make_jaxpr(layers.apply_layers(case, flows.StagedFlow(ordered=False)))(layers.draw_inputs(case))


def test_the_operations_have_every_primitive_of_the_traits_table_and_some_others():
    with jax.enable_checks(False):
        covered = {
            primitive_name
            for name in OPERATIONS.keys() - {"bits_64"}
            for primitive_name in _iterate_primitive_names(_trace_operation(name))
        }
    # The table covers several JAX releases, and our own rules and passes make some of its primitives.
    expected = trait_table.TABLE.keys() & set(primitives._JAX_PRIMITIVE_NAMES.values())
    assert len(expected) > 150 and expected - covered - NOT_SWEPT.keys() == set()
    assert len(covered - trait_table.TABLE.keys()) > 5


@pytest.mark.any_jax
def test_the_programs_have_every_operation_type_and_size():
    cases = list(map(generator.generate, range(generator.REQUIRED_OPERATION_INTERVAL * len(OPERATIONS))))
    applied = [s for case in cases for s in iterate_statements(case.body) if isinstance(s, Apply)]
    assert {s.operation for s in applied} == OPERATIONS.keys()
    assert {np.dtype(case.extra_type[0]) for case in cases} > traits._FULL_PRECISION_TYPES
    assert {name for names in DTYPES.values() for name in names} < {case.extra_type[0] for case in cases}
    assert {len(str(case.batch_size)) for case in cases} >= {1, 2, 3, 4}


def test_the_shrinker_minimizes_a_failing_case():
    failing_statement = Apply("flip", "v0", ("v1",))
    others = Apply("gaussian", "v1", ("v0",)), Apply("sum", "s0", ("v0",))
    loop = Block("scan", ((*others, Block("cond", ((failing_statement,), others))),), ("v0", "v1"), length=5)
    case = Case((loop, *others), ("v0", "s0"), (Layer("vmap", ("v0", "v1"), 7), Layer("jit")), width=17)
    fails = lambda case: case.has_layer("vmap") and failing_statement in iterate_statements(case.body)
    minimized = campaign.shrink_case(case, fuzzer.generate_reductions, fails)
    assert minimized == Case((failing_statement,), minimized.outputs[:1], (Layer("vmap"),))
