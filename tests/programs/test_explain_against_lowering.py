"""`explain` agrees with the StableHLO that `jax.jit` gives for seeded random programs."""

import collections
import contextlib
import itertools
import random
import re

import jax
import jax.numpy as jnp
import pytest
from jax.interpreters.mlir import ir

import stagedflow as sf
from stagedflow._compiler.cpu import loader

SEEDS = [0, 1, 2, 9, 33]
SCOPE_PATTERN = re.compile(r"(?:scan|while|cond|map)_\d+")
TRANSFORMS = [
    lambda f: f,
    jax.vmap,
    lambda f: jax.grad(lambda x: f(x).sum()),
    lambda f: jax.vmap(jax.grad(lambda x: f(x).sum())),
    lambda f: jax.grad(lambda x: jax.vmap(f)(x).sum()),
]


def draw_function(rng, flow, indices, depth):
    """Return a function from an array to one of the same type. Each loop and branch has a named scope of its own."""
    index = next(indices)
    if depth == 0:
        # No kernel can hold a Schur decomposition.
        decompose = lambda x: x + jax.lax.linalg.schur(jax.lax.stop_gradient(x).sum().reshape(1, 1))[0].sum()
        return decompose if rng.random() < 0.25 else lambda x: x * x / index
    kind = rng.choice(["scan", "scan", "while", "while", "cond", "map"])
    first, second = draw_function(rng, flow, indices, depth - 1), draw_function(rng, flow, indices, 0)
    step = lambda x: second(first(x))
    run = {
        "scan": lambda x: flow.scan(lambda v, _: (step(v), None), x, None, 50 + index)[0],
        "while": lambda x: flow.while_loop(lambda v: v.sum() < index, step, x),
        "cond": lambda x: flow.cond(x.sum() < index, first, second, x),
        "map": lambda x: flow.map(step, jnp.stack([x, x + 1, x + index])).sum(0),
    }[kind]
    scoped = jax.named_scope(f"{kind}_{index}")(run)
    return jax.jit(scoped) if rng.random() < 0.3 else scoped


def collect_operations(lowered):
    """Return the scopes of XLA's loops, and the name of each kernel."""
    loop_scopes, kernel_names = set(), collections.Counter()

    def visit_operation(operation):
        name = " ".join(re.findall(r'"([^"]*)"', str(operation.location))[:2])
        if operation.name == "stablehlo.while":
            loop_scopes.update(SCOPE_PATTERN.findall(name)[-1:])
        elif operation.name == "stablehlo.custom_call" and loader.TARGET in str(
            operation.attributes["call_target_name"]
        ):
            kernel_names[re.search(r"\bkernel(_\w+)?\b(?!:)", name)[0]] += 1
        return ir.WalkResult.ADVANCE

    lowered.compiler_ir().operation.walk(visit_operation)
    return {scope for scope in loop_scopes if not scope.startswith("cond")}, kernel_names


@pytest.mark.cpu
@pytest.mark.parametrize("seed", SEEDS)
def test_report_matches_the_lowered_program(seed, request):
    rng = random.Random(seed)
    flow = rng.choice([sf, jax.lax])
    if flow is jax.lax:
        request.getfixturevalue("installed")
    function = TRANSFORMS[seed % len(TRANSFORMS)](draw_function(rng, flow, itertools.count(1), rng.choice([1, 2, 2])))
    x = jax.ShapeDtypeStruct((64, 2), "f4")
    with sf.disable_passes("kernels") if rng.random() < 0.15 else contextlib.nullcontext():
        report = sf.explain(function, x)
        loop_scopes, kernel_names = collect_operations(jax.jit(function).lower(x))
    xla_loops = [loop for loop in report.walk() if loop.runs_as == "xla" and loop.kind != "cond"]
    assert {SCOPE_PATTERN.findall(loop.scope)[-1] for loop in xla_loops} == loop_scopes, report
    assert all(loop.location.startswith(__file__) for loop in report.walk()), report
    kernels = {id(kernel): kernel.name for loop in report.walk() for kernel in loop.kernels}
    assert collections.Counter(kernels.values()) == kernel_names, report
    assert "does not rewrite" not in report
