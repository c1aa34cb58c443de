"""Stress tests with many kernels, threads, forks, and exits during a call. Each runs in its own process, also on lax.

Run with `python -m benchmarks load`, or one trial with `python -m benchmarks.load kernels --count 10000`.
Memory, mappings and descriptors are read from Linux's /proc.
"""

import argparse
import concurrent.futures
import contextlib
import gc
import itertools
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import jax
import numpy as np
from jax import lax

import stagedflow as sf
from stagedflow._compiler.cpu import loader

FLOWS = {"stagedflow": sf, "lax": lax}
STARTS = np.arange(24, dtype=np.int32)
TIMEOUT_SECONDS = 300

IMPORT_SCRIPT = """
import time
start = time.process_time()
import jax
middle = time.process_time()
import stagedflow
print(middle - start, time.process_time() - middle)
"""


def make_counting_loop(flow, k):
    """Return a program whose machine code differs for each `k`."""
    limit, step = np.int32(k + 100), np.int32(k + 1)
    return jax.vmap(lambda start: flow.while_loop(lambda y: lax.lt(y, limit), lambda y: lax.add(y, step), start))


def check_result(k, actual):
    steps = -((STARTS - k - 100) // (k + 1))
    np.testing.assert_array_equal(actual, np.resize(STARTS + steps * (k + 1), len(actual)))


def compile_and_check(flow, k):
    f = jax.jit(make_counting_loop(FLOWS[flow], k))
    check_result(k, f(STARTS))
    return f


def format_resource_usage():
    gc.collect()
    megabytes = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6
    mappings, descriptors = Path("/proc/self/maps").read_text().count("\n"), len(os.listdir("/proc/self/fd"))
    return (
        f"{megabytes:6.0f} MB {sys.getallocatedblocks():9} blocks {mappings:6} mappings {descriptors:3} descriptors"
        f"{loader.LOADER.free_released_kernels():6} kernels {time.process_time():7.1f} s"
    )


def compile_kernels(flow, count=60, retained=None):
    """Each program is released after one call. The caches are full after about 1,000."""
    for k in range(count):
        f = compile_and_check(flow, k)
        if retained is not None:
            retained.append(f)
        if k == 0 or (k + 1) % max(count // 10, 30) == 0:
            print(f"{k + 1:6} programs {format_resource_usage()}", flush=True)


def compile_and_retain_kernels(flow, count=60):
    compile_kernels(flow, count, retained=[])


def _clear_caches():
    with contextlib.suppress(RuntimeError):  # JAX's list of its caches may change in another thread, with lax too
        jax.clear_caches()


def run_threads(flow, count=32, rounds=2):
    """Each thread traces, compiles and calls, and in between installs, uninstalls or clears JAX's caches."""
    flow_module, shared_function = FLOWS[flow], compile_and_check(flow, 0)
    state_changes = itertools.cycle([sf.install, gc.collect, sf.uninstall] * (flow_module is sf) + [_clear_caches])

    def run_thread(thread):
        for k in range(thread, thread + rounds):  # adjacent threads compile the same programs
            compile_and_check(flow, k)
            next(state_changes)()
            compile_and_check("lax", k)
            check_result(k, make_counting_loop(flow_module, k)(STARTS))
            power = lambda x: flow_module.fori_loop(0, 2, lambda _, y: y * x, np.float32(k))
            assert jax.grad(power)(np.float32(3)).item() == 6 * k
            for i in range(4):
                check_result(0, shared_function(np.resize(STARTS, 50_000)))  # a batch large enough for every core
                assert flow_module.cond(i % 2, lambda: k + i, lambda: -k).item() == (k + i if i % 2 else -k)

    try:
        with concurrent.futures.ThreadPoolExecutor(count) as pool:
            list(pool.map(run_thread, range(count)))
    finally:
        sf.uninstall()


def run_threaded_kernels(flow, count=16, rounds=40):
    """Many threads call one kernel that divides each of its steps among the cores, so that most helpers start late."""
    step = lambda _, x: (jax.numpy.roll(x, 1, 0) + jax.numpy.roll(x, 1, 1) + x.max()) % 1009
    start = np.arange(384 * 384, dtype=np.int32).reshape(384, 384) % 1009
    function, expected = jax.jit(lambda x: FLOWS[flow].fori_loop(0, 20, step, x)), lax.fori_loop(0, 20, step, start)
    print(sf.explain(function, start).partition("\n")[0])
    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        list(pool.map(lambda _: np.testing.assert_array_equal(function(start), expected), range(count * rounds)))


def _child_succeeds(method, target, *args):
    child = multiprocessing.get_context(method).Process(target=target, args=args)
    child.start()
    child.join(TIMEOUT_SECONDS / 10)
    child.kill()
    return child.exitcode == 0


def run_forks(flow):
    """JAX itself cannot compile in a child that is forked after its first computation, so that one only traces."""
    assert _child_succeeds("fork", compile_and_check, flow, 1)
    f = compile_and_check(flow, 2)
    assert _child_succeeds("fork", jax.eval_shape, make_counting_loop(FLOWS[flow], 3), STARTS)
    assert _child_succeeds("spawn", compile_and_check, flow, 4)
    check_result(2, f(STARTS))


def _make_long_call(flow):
    """Return a call that uses every core for about half a second."""
    f = jax.jit(jax.vmap(lambda x: FLOWS[flow].fori_loop(0, 2000, lambda _, y: lax.sin(y), x)))
    xs = jax.numpy.ones(100_000 if flow == "stagedflow" else 20_000)
    f(xs).block_until_ready()
    return lambda: f(xs)


def _start_daemon_loop(task):
    started = threading.Event()

    def repeat():
        for k in itertools.count():
            task(k)
            started.set()

    threading.Thread(target=repeat, daemon=True).start()
    started.wait()
    time.sleep(0.02)


def exit_in_call(flow):
    _make_long_call(flow)()


def exit_in_thread_call(flow):
    call = _make_long_call(flow)
    _start_daemon_loop(lambda _: call().block_until_ready())


def exit_in_thread_compile(flow):
    _start_daemon_loop(lambda k: compile_and_check(flow, k))


TRIALS = {
    "kernels": compile_kernels,
    "retained_kernels": compile_and_retain_kernels,
    "threads": run_threads,
    "threaded_kernels": run_threaded_kernels,
    "forks": run_forks,
    "exit_in_call": exit_in_call,
    "exit_in_thread_call": exit_in_thread_call,
    "exit_in_thread_compile": exit_in_thread_compile,
}


def run_trial(trial, flow):
    command = [sys.executable, "-W", "ignore", "-m", "benchmarks.load", trial, "--flow", flow]
    try:
        process = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        return "timed out"
    return f"status {process.returncode}\n{process.stdout}{process.stderr[-1000:]}".strip()


def measure_import_times(rounds=5):
    """Return the minimum CPU seconds to import JAX, and then stagedflow. The first round writes the bytecode."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    lines = [subprocess.check_output([sys.executable, "-c", IMPORT_SCRIPT], env=environment) for _ in range(1 + rounds)]
    return np.array([line.split() for line in lines], float).min(axis=0)


def main():
    jax_seconds, stagedflow_seconds = measure_import_times()
    ratio = stagedflow_seconds / jax_seconds
    print(f"import: JAX {jax_seconds:.3f} s, then stagedflow {stagedflow_seconds:.3f} s, which adds {ratio:.0%}")
    for trial, flow in itertools.product(TRIALS, FLOWS):
        print(f"{trial}, {flow}: {run_trial(trial, flow)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.load", description=__doc__)
    parser.add_argument("trial", nargs="?", choices=TRIALS, help="run only this one, in this process")
    parser.add_argument("--flow", choices=FLOWS, default="stagedflow")
    parser.add_argument("--count", type=int, help="the number of programs or threads")
    options = parser.parse_args()
    if options.trial is None:
        main()
    else:
        TRIALS[options.trial](options.flow, *filter(None, [options.count]))
