"""User code for `mypy` to check against the public signatures. It is never executed."""

from typing import NamedTuple, assert_type

import jax
import jax.numpy as jnp

import stagedflow as sf
from stagedflow import lax


class State(NamedTuple):
    x: jax.Array


def step(state: State, x: jax.Array) -> tuple[State, jax.Array]:
    return State(state.x + x), x


def advance(state: State) -> State:
    return State(state.x / 2)


def solve(f: object, guess: jax.Array) -> jax.Array:
    return guess


def check_result_types(state: State, xs: jax.Array) -> None:
    assert_type(sf.scan(step, state, xs, where=xs > 0), tuple[State, jax.Array])
    assert_type(lax.scan(step, state, xs), tuple[State, jax.Array])
    assert_type(sf.scan_while(lambda s: s.x > 0, step, state, xs), tuple[State, jax.Array, jax.Array])
    assert_type(sf.while_loop(lambda s: s.x > 0, advance, state), State)
    assert_type(sf.fori_loop(0, xs[0], lambda _, s: advance(s), state), State)
    assert_type(sf.cond(xs[0] > 0, advance, advance, state), State)
    assert_type(sf.switch(1, [advance], state), State)
    assert_type(sf.map_items(advance, [state]), list[State])
    assert_type(sf.optimize(advance)(state), State)
    assert_type(sf.custom_root(jnp.sin, xs, solve, solve), jax.Array)
    assert_type(lax.dynamic_slice(xs, [0], [1]), jax.Array)
    assert_type(sf.__version__, str)


def check_rejected_arguments(state: State, xs: jax.Array) -> None:
    sf.cond("yes", advance, advance, state)  # type: ignore[arg-type]
    sf.fori_loop(0, None, lambda _, s: s, state)  # type: ignore[arg-type]
    sf.while_loop(advance, advance, state)  # type: ignore[arg-type]
    sf.scan(step, state, xs, length="3")  # type: ignore[arg-type]
    sf.optimize(advance)(xs)  # type: ignore[arg-type]
