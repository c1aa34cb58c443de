"""An interpreter that collects tagged values from inside loops and branches, whether lax's or stagedflow's.

A scan stacks a tag's values, and a while loop keeps the last. A tag that is never reached gives zeros.

Run with `python examples/collect_tags.py`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import stagedflow as sf
from stagedflow import extend

ResultsAndTags = tuple[list[Any], dict[str, Any]]  # the results, and the tagged values by name

_tag = extend.define("tag", lambda x, name: [x])


def tag(x: Any, name: str) -> Any:
    """Return `x`, marked for `collect`."""
    return _tag(x, name=name)[0]


def collect(f: Callable[..., Any]) -> Callable[..., tuple[Any, dict[str, Any]]]:
    """Transform `f` to return its result and its tagged values."""

    def run_and_collect(*args: Any) -> tuple[Any, dict[str, Any]]:
        staged = extend.stage(f, *args)
        results, tags = _interpret(staged.jaxpr, *staged.consts, *extend.split(args)[0])
        return staged.out_tree.unflatten(results), tags

    return run_and_collect


def _interpret(jaxpr: extend.Jaxpr, *args: Any) -> ResultsAndTags:
    tags: dict[str, Any] = {}

    def rule(eqn: extend.Eqn, inputs: list[Any]) -> Sequence[Any] | None:
        if (params := _tag.params_of(eqn)) is not None:
            results, new_tags = inputs, {params["name"]: inputs[0]}
        elif (body := extend.callee(eqn)) is not None and _has_tags(body):
            results, new_tags = _interpret(body, *inputs)
        elif (operation := extend.view(eqn, inputs)) is not None and any(map(_has_tags, operation.bodies)):
            results, new_tags = _RULES[type(operation)](operation)
        else:
            return None
        if duplicates := tags.keys() & new_tags.keys():
            raise ValueError(f"the tags {sorted(duplicates)} are used twice")
        tags.update(new_tags)
        return results

    return extend.evaluate(jaxpr, args, rule), tags


def _has_tags(jaxpr: extend.Jaxpr) -> bool:
    return any(eqn.primitive is _tag.primitive for eqn in extend.walk(jaxpr))


def _make_zero_tags(jaxpr: extend.Jaxpr) -> dict[str, Any]:
    staged = extend.stage(lambda *args: _interpret(jaxpr, *args)[1], *jaxpr.in_avals)
    return staged.out_tree.unflatten([extend.values.zeros(aval) for aval in staged.out_avals])


def _interpret_scan(loop: extend.Scan) -> ResultsAndTags:
    def step(carry: list[Any], x: list[Any]) -> Any:
        results, tags = _interpret(loop.body, *loop.consts, *carry, *x)
        return results[: len(carry)], (results[len(carry) :], tags)

    carry, (ys, tags) = sf.scan(step, list(loop.carry), list(loop.xs), loop.length, loop.reverse)
    return [*carry, *ys], tags


def _interpret_while(loop: extend.While) -> ResultsAndTags:
    loop = loop.with_scalar_predicate()
    step = lambda state: _interpret(loop.body, *loop.consts, *state[0])
    return sf.while_loop(lambda state: loop.proceed(*state[0]), step, (list(loop.carry), _make_zero_tags(loop.body)))


def _interpret_cond(conditional: extend.Cond) -> ResultsAndTags:
    zero_tags = {name: zeros for branch in conditional.branches for name, zeros in _make_zero_tags(branch).items()}

    def run_branch(branch: extend.Jaxpr) -> ResultsAndTags:
        results, tags = _interpret(branch, *conditional.args)
        return results, zero_tags | tags

    return sf.switch(conditional.index, [functools.partial(run_branch, branch) for branch in conditional.branches])


_RULES: dict[type, Callable[[Any], ResultsAndTags]] = {
    extend.Scan: _interpret_scan,
    extend.While: _interpret_while,
    extend.Cond: _interpret_cond,
}


def main() -> None:
    def collatz_step(n: jax.Array, _: None) -> tuple[jax.Array, None]:
        return lax.cond(n % 2 == 0, lambda: tag(n // 2, "halved"), lambda: tag(3 * n + 1, "tripled")), None

    last, tags = collect(lambda n: sf.scan(collatz_step, n, length=5)[0])(jnp.int32(6))
    print(last, {name: values.tolist() for name, values in tags.items()})


if __name__ == "__main__":
    main()
