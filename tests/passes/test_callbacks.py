"""A loop with callbacks runs as a kernel between them, and calls back as lax does."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import stagedflow as sf
from tests.kernels.helpers import assert_same
from tests.kernels.programs import count_kernels

pytestmark = pytest.mark.cpu

STATE = np.linspace(0, 1, 4, dtype="f4")


def advance(x):
    return jnp.tanh(jnp.linalg.solve(jnp.eye(4) + 0.1 * jnp.outer(x, x), x + 1))


def report_periodically(flow, record, x):
    def step(x, i):
        report = lambda name: jax.debug.callback(partial(record, name), i, x[0], ordered=True)
        flow.cond(i % 7 == 0, lambda: report("seven"), lambda: None)
        x = advance(x)
        flow.cond(i % 5 == 0, lambda: flow.cond(i % 2 == 0, lambda: report("ten"), lambda: None), lambda: None)
        return x, x.sum()

    return flow.scan(step, x, jnp.arange(71))


def report_in_reverse(flow, record, x):
    def step(x, i):
        branches = [lambda: None, lambda: jax.debug.callback(record, "switch", i, x[0], ordered=True), lambda: None]
        flow.switch(i % 9, branches)
        return advance(x), i

    return flow.scan(step, x, jnp.arange(40), reverse=True)


def use_callback_result(flow, record, x):
    """The callback returns the step at which it is next called."""

    def call_back(i, value):
        record("next", i, value)
        return np.int32(2 * i + 1)

    def step(carry):
        i, due, x = carry
        x = advance(x)
        return i + 1, flow.cond(i == due, lambda: io_callback(call_back, due, i, x[0], ordered=True), lambda: due), x

    return flow.while_loop(lambda carry: carry[1] < 100, step, (np.int32(0), np.int32(0), x))


def return_nothing(flow, record, x):
    report = lambda i: flow.cond(
        i % 3 == 0, lambda: jax.debug.callback(record, "map", i, x[0], ordered=True), lambda: None
    )
    return flow.map(report, jnp.arange(700))


def run_no_steps(flow, record, x):
    def step(x):
        flow.cond(x[0] < 1, lambda: jax.debug.callback(record, "never", 0, x[0], ordered=True), lambda: None)
        return advance(x)

    return flow.while_loop(lambda x: x[0] > 5, step, x)


def run_and_record(program, flow):
    events = []
    lowered = jax.jit(partial(program, flow, lambda name, i, value: events.append((name, int(i), float(value))))).lower(
        STATE
    )
    result = jax.block_until_ready(lowered.compile()(STATE))
    jax.effects_barrier()
    return result, events, count_kernels(lowered)


@pytest.mark.parametrize(
    "program", [report_periodically, report_in_reverse, use_callback_result, return_nothing, run_no_steps]
)
def test_callbacks_fire_as_in_lax(program):
    expected, expected_events, _ = run_and_record(program, lax)
    actual, events, kernel_count = run_and_record(program, sf)
    assert kernel_count == 1 or program is return_nothing
    assert_same(actual, expected, 1e-5)
    assert [event[:2] for event in events] == [event[:2] for event in expected_events]
    np.testing.assert_allclose([event[2] for event in events], [event[2] for event in expected_events], 1e-5)


def test_an_exception_stops_the_loop():
    steps = []

    def fail_at_step_14(name, i, value):
        steps.append(int(i))
        if i == 14:
            raise ValueError("step 14")

    with pytest.raises(Exception, match="step 14"):
        jax.block_until_ready(jax.jit(partial(report_periodically, sf, fail_at_step_14))(STATE))
    assert steps == [0, 0, 7, 10, 14]


def test_a_short_step_that_always_calls_back_stays_with_xla():
    def step(x, _):
        jax.debug.print("{}", x)
        return advance(x), None

    assert count_kernels(jax.jit(lambda x: sf.scan(step, x, length=9)[0]).lower(STATE)) == 0


def test_a_loop_with_a_progress_bar_is_a_kernel():
    run = lambda x: sf.fori_loop(0, 1000, lambda _, x: advance(x), x, progress="steps")
    assert count_kernels(jax.jit(run).lower(STATE)) == 1
