"""Several threads and processes, and JAX's debugging modes."""

import concurrent.futures
import socket
import subprocess
import sys
import traceback

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import jet

import stagedflow as sf

DISTRIBUTED_SCRIPT = """
import hashlib, sys
import jax, jax.numpy as jnp, numpy as np
import stagedflow as sf

rank = int(sys.argv[1])
jax.config.update("jax_platforms", "cpu")
jax.distributed.initialize(sys.argv[2], 2, rank, cluster_detection_method="deactivate")
mesh = jax.make_mesh((2,), ("hosts",), axis_types=(jax.sharding.AxisType.Auto,))
names = ["sum", 7, "max"][:: 1 if rank else -1]
reduce = {"sum": jax.lax.psum, 7: jax.lax.pmin, "max": jax.lax.pmax}

def run(x):
    step = lambda _, state: {name: reduce[name](value + x, "hosts") for name, value in state.items()}
    final = sf.fori_loop(0, 3, step, {name: np.zeros(1, "f4") for name in names})
    return final["sum"], final[7], final["max"]

x = jax.make_array_from_process_local_data(jax.NamedSharding(mesh, jax.P("hosts")), np.array([rank + 1.0], "f4"))
f = jax.jit(jax.shard_map(run, mesh=mesh, in_specs=jax.P("hosts"), out_specs=jax.P()))
print([y.item() for y in f(x)], hashlib.sha256(f.lower(x).as_text().encode()).hexdigest())
"""

PERSISTENT_CACHE_SCRIPT = """
import sys
import jax, jax.numpy as jnp
import stagedflow as sf

jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.rpartition("/")[2]))

def f(w, n):
    step = lambda s: {"x": sf.scan(lambda c, _: (jnp.sin(c @ w), None), s["x"], length=9)[0], "i": s["i"] + 1}
    return sf.while_loop(lambda s: s["i"] < n, step, {"i": 0, "x": w})["x"].sum()

f(jnp.eye(2), 2)
lowered = jax.jit(jax.vmap(jax.grad(f), (None, 0))).lower(jnp.eye(2), jnp.arange(3))
assert "stagedflow_kernel" in lowered.as_text()
print(lowered.compile()(jnp.eye(2), jnp.arange(3)).sum(), end=" ")
print(events.count("cache_hits"), events.count("cache_misses"))
"""


def start_script(program, *args):
    command = [sys.executable, "-c", program, *map(str, args)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def read_last_line(process):
    try:
        stdout, stderr = process.communicate(timeout=120)
    finally:
        process.kill()
    assert process.returncode == 0, stderr
    return stdout.splitlines()[-1]


def test_multi_device_suite(request):
    command = [sys.executable, "-m", "pytest", "--devices", "-q", "-p", "no:cacheprovider"]
    result = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.any_jax
def test_hosts_that_order_their_dicts_differently_agree():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    hosts = [start_script(DISTRIBUTED_SCRIPT, rank, address) for rank in range(2)]
    try:
        first, second = map(read_last_line, hosts)
    finally:
        hosts[1].kill()
    assert first == second
    assert first.startswith("[21.0, 3.0, 6.0]")


def test_the_persistent_cache_hits_in_another_process(tmp_path):
    (result, _, misses), second_run = (
        read_last_line(start_script(PERSISTENT_CACHE_SCRIPT, tmp_path)).split() for _ in range(2)
    )
    assert second_run == [result, misses, "0"] and int(misses) >= 2


@pytest.mark.any_jax
def test_python_exits_while_a_kernel_runs(request):
    command = [sys.executable, "-m", "benchmarks.load", "exit_in_call"]
    result = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def test_concurrent_threads():
    def run_worker(k):
        def accumulate(x):
            return sf.while_loop(lambda s: s[0] < k, lambda s: (s[0] + 1, s[1] + x * k), (0, 0.0))[1]

        branch_results = [sf.cond(i % 2, lambda: k + i, lambda: -k).item() for i in range(20)]
        return branch_results, accumulate(1.0).item(), jax.jit(jax.grad(accumulate))(1.0).item()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run_worker, range(4)))
    assert results == [([k + i if i % 2 else -k for i in range(20)], k * k, k * k) for k in range(4)]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_debug_nans_points_into_the_body(wrap):
    def body(_, x):
        return jnp.log(x)

    with jax.debug_nans(), pytest.raises(FloatingPointError, match="log") as error_info:
        wrap(lambda x: sf.fori_loop(0, 4, body, x))(jnp.float32(2))
    assert "return jnp.log(x)" in "".join(traceback.format_exception(error_info.value))


def test_third_party_interpreter_works_in_plain_mode():
    f = lambda x: sf.associative_scan(jnp.multiply, x)
    with sf.plain():
        _, (slope,) = jet.jet(f, [jnp.array([2.0, 3.0])], [[jnp.ones(2)]])
    assert slope.tolist() == [1, 5]
