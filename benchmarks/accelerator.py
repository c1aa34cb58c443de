"""Test and time stagedflow on the GPU or TPU that is present: `python -m benchmarks.accelerator [group ...]`."""

import argparse
import concurrent.futures
import multiprocessing
import os
import re
import subprocess
import sys
from pathlib import Path

import jax

import stagedflow
from benchmarks import groups
from benchmarks.timing import compare_run_times, format_summary, measure_first_call

DEFAULT_GROUPS = ["vmapped_loops", "single_loops", "array_axes", "associative_scans", "hazards"]
CONFORMANCE_TESTS = Path(__file__).parents[1] / "tests" / "ops" / "test_conformance.py"


def run_conformance_tests(platform):
    return (
        subprocess.run([sys.executable, "-m", "pytest", "-q", CONFORMANCE_TESTS, "-k", f"_on_{platform}"]).returncode
        == 0
    )


def measure_programs(programs, compile_barrier, device_lock):
    """Compile `programs` in parallel with the other processes, then time them while holding `device_lock`."""
    # XLA's dots would otherwise have lower precision than a kernel's, and the results could not be compared.
    jax.config.update("jax_default_matmul_precision", "highest")
    measurements = {}
    try:
        for group, name in programs:
            try:
                variants = [groups.get_programs(group)[name](flow) for flow in (jax.lax, stagedflow)]
            except ModuleNotFoundError as error:
                print(f"{name} is skipped: {error.name} is not installed", flush=True)
            else:
                measurements[group, name] = [measure_first_call(*variant) for variant in variants]
    finally:
        compile_barrier.wait()
    with device_lock:
        return {
            key: (
                compare_run_times(baseline, candidate, 3, groups.get_min_matching_fraction(key[0])),
                candidate.function.as_text().count("xla.gpu.ptx"),
            )
            for key, (baseline, candidate) in measurements.items()
        }


def measure_in_processes(programs, processes):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, concurrent.futures.ProcessPoolExecutor(processes, context) as pool:
        synchronization = manager.Barrier(processes), manager.Lock()
        futures = [pool.submit(measure_programs, programs[i::processes], *synchronization) for i in range(processes)]
        entries = {key: result for future in futures for key, result in future.result().items()}
    return {key: entries[key] for key in programs if key in entries}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "groups", nargs="*", default=DEFAULT_GROUPS, help="those of `python -m benchmarks` that are compiled"
    )
    parser.add_argument("--only", default="", help="only the programs whose names match this regular expression")
    parser.add_argument(
        "--processes", type=int, default=1, help="the number of compiling processes. A TPU allows only one"
    )
    parser.add_argument("--cpu", action="store_true", help="run even if there is no accelerator")
    options = parser.parse_args()
    selected_groups = groups.expand_families(options.groups)
    if unknown := [group for group in selected_groups if group not in groups.GROUPS]:
        parser.error(f"there is no group {unknown[0]!r}")
    if options.processes < 1:
        parser.error("--processes must be at least 1")
    # A TPU belongs to one process at a time, so this one never opens it.
    query_command = [sys.executable, "-c", "import jax; print(jax.default_backend(), jax.devices()[0].device_kind)"]
    platform, kind = (
        subprocess.run(query_command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip().split(" ", 1)
    )
    if platform == "cpu" and not options.cpu:
        parser.error("JAX finds no GPU or TPU")
    is_conformant = run_conformance_tests(platform)
    print(f"\n{kind}, JAX {jax.__version__}: conformance {'passed' if is_conformant else 'FAILED'}", flush=True)
    programs = [
        (group, name)
        for group in selected_groups
        for name in groups.get_programs(group)
        if re.search(options.only, name)
    ]
    results = measure_in_processes(programs, options.processes)
    for group in selected_groups:
        if group_results := {name: entries for (other, name), entries in results.items() if other == group}:
            print(
                "",
                *(f"{name:36} {count} kernels  {result}" for name, (result, count) in group_results.items()),
                sep="\n",
            )
            summary = format_summary({name: result for name, (result, _) in group_results.items()})
            print(f"{group}, geometric means: {summary}")
    return 0 if is_conformant and all(result.is_correct for result, _ in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
