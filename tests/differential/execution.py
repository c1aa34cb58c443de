"""Run a case with stagedflow, with lax, or in Python."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import stagedflow as sf
from stagedflow._compat.version import JAX
from stagedflow._passes import log
from tests.differential import flows, layers, tuning
from tests.differential.programs import DERIVATIVES, iterate_statements


@dataclasses.dataclass(frozen=True)
class Outcome:
    """`rerun` takes other inputs. Costs are measured only under `jit`, where inputs may be abstract."""

    values: dict
    events: list
    error: Exception | None = None
    rerun: Callable | None = None
    temporary_bytes: int | None = None
    seconds_to_compile: float = 0.0
    seconds_to_run: float = 0.0
    passes: frozenset[str] = frozenset()


def measure_cpu_time(f):
    """Return the result of `f()` and the CPU time of all threads."""
    started = time.process_time()
    return jax.block_until_ready(f()), time.process_time() - started


def _is_ordered(case):
    return not case.has_layer("vmap", "devices")


def _get_sorted_events(case, flow):
    has_scan = any(getattr(s, "kind", None) in ("scan", "map", "fori_loop") for s in iterate_statements(case.body))
    if (
        JAX < (0, 12) and has_scan and case.has_layer(*DERIVATIVES)
    ):  # lax moves a callback with constant arguments out of it
        return []
    # JAX keeps the order only among callbacks of one kind.
    return sorted(flow.events, key=lambda event: event[0] if _is_ordered(case) else event)


def _run_case(case, flow, inputs, optimizes=False):
    f, costs = layers.apply_layers(case, flow, optimizes), {}
    try:
        if not flow.is_python and case.layers and case.layers[-1].kind == "jit":
            f, costs["seconds_to_compile"] = measure_cpu_time(lambda: f.lower(inputs).compile())
            costs["temporary_bytes"] = f.memory_analysis().temp_size_in_bytes
            if any(isinstance(x, jax.ShapeDtypeStruct) for x in inputs.values()):
                return Outcome({}, [], **costs)
        outputs, costs["seconds_to_run"] = measure_cpu_time(lambda: f(inputs))
        jax.effects_barrier()
    except Exception as error:
        return Outcome({}, [], error)
    return Outcome(convert_to_numpy(outputs), _get_sorted_events(case, flow), rerun=f, **costs)


def convert_to_numpy(values):
    return {name: np.asarray(x, jnp.result_type(x)) for name, x in values.items()}


@contextlib.contextmanager
def _configure_reference(is_timed):
    """Most of a campaign's time goes to compiling, and LLVM's optimizer takes half of that."""
    was_disabled = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", was_disabled or not is_timed)
    try:
        with jax.enable_checks(False):
            yield
    finally:
        jax.config.update("jax_disable_most_optimizations", was_disabled)


def run_in_python(case, inputs):
    with _configure_reference(is_timed=False):
        return _run_case(case, flows.PythonFlow(), inputs)


def run_with_lax(case, inputs, is_timed=False):
    flow = flows.BoundedLaxFlow if case.has_layer("grad", "linearize") else flows.LaxFlow
    with _configure_reference(is_timed):
        return _run_case(case, flow(_is_ordered(case), has_guards=False), inputs)


@contextlib.contextmanager
def _install_temporarily():
    sf.install()
    try:
        yield
    finally:
        sf.uninstall()


def run_with_stagedflow(case, inputs):
    has_guards, passes = case.written_in_lax and case.layers[0].kind == "optimize", set()
    flow = functools.partial(flows.LaxFlow, has_guards=has_guards) if case.written_in_lax else flows.StagedFlow
    with (
        layers.set_promotion(is_strict=case.data_seed % 4 == 0),
        tuning.override_thresholds(case.tuning),
        sf.disable_passes(*case.disabled),
        _install_temporarily() if case.installed else contextlib.nullcontext(),
        # Enabling the log would change the code path of the program.
        mock.patch.object(log, "add_entry", lambda _, name, is_applied, *rest: is_applied and passes.add(name)),
    ):
        outcome = _run_case(case, flow(_is_ordered(case)), inputs, optimizes=has_guards or not case.installed)
    return dataclasses.replace(outcome, passes=frozenset(passes))
