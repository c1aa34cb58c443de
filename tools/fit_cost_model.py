"""Fits the constants of the CPU cost model to the generated programs with even seeds and to the benchmarks.

python -m tools.fit_cost_model measure timings.jsonl   # on a quiet machine
python -m tools.fit_cost_model fit timings.jsonl       # rewrites stagedflow/_cost/cpu_constants.py
"""

import argparse
import json
import re
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from scipy import optimize

import stagedflow as sf
from benchmarks import groups, regret
from benchmarks.generated_programs import generate_program
from stagedflow._compat import jaxprs
from stagedflow._compiler.schedule import cost
from stagedflow._cost import cpu_constants, trip_counts
from stagedflow._cost.cpu import CpuCostModel, count_fresh_bytes
from stagedflow._cost.model import TermCounts
from stagedflow._ir import walk
from stagedflow._ir.batched_program import BatchedProgram

# The weight, in samples, that holds a constant to its present value. A term that no program has keeps that value.
PRIOR_WEIGHT = 0.3
CALL_SECONDS = 2e-5
# An error in the logarithm of a time beyond this counts linearly, so that outliers do not dominate.
OUTLIER_SCALE = 0.3
# Programs of milliseconds cannot determine the fixed cost of a call, which decides for those of microseconds.
FIXED_TERMS = ("kernel_launch", "xla_program")
# They add what the generated programs lack: steps of microseconds, factorizations, sorts and samplers.
BENCHMARK_GROUPS, MAX_SECONDS = ["single_loops", "vmapped_loops", "array_axes", "hazards"], 0.02


def get_program(key):
    """`key` is a seed, or a group and a name."""
    return generate_program(key) if isinstance(key, int) else (key[1], groups.get_programs(key[0])[key[1]])


def trace_lax_program(build):
    function, args = build(jax.lax)
    leaves, tree = jax.tree.flatten(args)
    call_flattened = lambda *leaves: jax.tree.leaves(function(*jax.tree.unflatten(tree, leaves)))
    return jaxprs.trace_closed(call_flattened, list(map(jax.typeof, leaves)))


def list_program_keys():
    """Leave out the programs whose trip counts depend on their data, which no model knows, and the slowest."""
    keys = [seed for seed in regret.FITTED_SEEDS if "uneven" not in generate_program(seed)[0]]
    for group in groups.expand_families(BENCHMARK_GROUPS):
        for name, build in groups.get_programs(group).items():
            jaxpr = trace_lax_program(build)
            is_dynamic = any(eqn.primitive is jax.lax.while_p for eqn in walk.walk(jaxpr))
            if (
                not is_dynamic
                and CpuCostModel().estimate_xla_seconds(BatchedProgram.create_unbatched(jaxpr)) < MAX_SECONDS
            ):
                keys.append((group, name))
    return keys


def assume_true_trip_count(name):
    """A while loop's trip count is known here, and a guess would only add noise to the fit."""
    match = re.search(r"while(\d+)", name)
    return mock.patch.object(trip_counts, "DEFAULT_TRIP_COUNT", int(match[1]) if match else 0)


def count_allocated_bytes(executable):
    memory = executable.memory_analysis()
    return count_fresh_bytes(memory.temp_size_in_bytes) + count_fresh_bytes(memory.output_size_in_bytes)


def measure_program(key):
    """Time lax, and the kernels that are estimated to be the fastest and the slowest."""
    name, build = get_program(key)
    (reference, args), (function, _) = build(jax.lax), build(sf)
    executables, kernel_terms = [regret.compile_program(reference, args)[0]], []
    for exponent in (1, -1):
        estimate_seconds = lambda kernel, estimate=cost.estimate_kernel_seconds: estimate(kernel) ** exponent
        with assume_true_trip_count(name), mock.patch.object(cost, "estimate_kernel_seconds", estimate_seconds):
            executable, kernels = regret.compile_program(function, args, regret.force_kernels())
        terms = TermCounts()
        for kernel in kernels:
            terms.add(cost.count_kernel_terms(kernel))
        if not kernels or " while(" in executable.as_text() or terms in kernel_terms:
            break
        executables.append(executable)
        kernel_terms.append(terms)
    lax_seconds, *seconds = regret.measure_interleaved(executables, args)
    # These include the copies that XLA makes around a kernel, which selection does not see.
    lax_bytes, *kernel_bytes = map(count_allocated_bytes, executables)
    kernel_terms = [terms | {"kernel_fresh_bytes": n} for terms, n in zip(kernel_terms, kernel_bytes, strict=True)]
    samples = list(zip(kernel_terms, seconds, strict=True))
    return {"key": key, "name": name, "lax": lax_seconds, "lax_bytes": lax_bytes, "kernels": samples}


def count_lax_terms(record):
    name, build = get_program(record["key"])
    jaxpr = trace_lax_program(build)
    with assume_true_trip_count(name):
        return CpuCostModel().count_xla_terms(BatchedProgram.create_unbatched(jaxpr)) | {
            "xla_fresh_bytes": record["lax_bytes"]
        }


def fit_constants(samples, prefix):
    """Return the constants whose names have `prefix`, fitted to pairs of term counts and seconds."""
    priors = {term: seconds for term, seconds in cpu_constants.SECONDS.items() if term.startswith(prefix) and seconds}
    priors = {term: seconds for term, seconds in priors.items() if term not in FIXED_TERMS}
    counts = np.array([[terms.get(term, 0) * priors[term] for term in priors] for terms, _ in samples])
    # The time of a call from Python is part of each measurement.
    # A kernel also has some of XLA's terms, for what the two do alike.
    to_seconds = lambda terms: sum(cpu_constants.SECONDS[x] * n for x, n in terms.items() if not x.startswith(prefix))
    seconds = np.maximum([seconds - to_seconds(terms) - CALL_SECONDS for terms, seconds in samples], CALL_SECONDS)
    get_errors = lambda log_factors: np.log(counts @ np.exp(log_factors) / seconds)
    get_residuals = lambda log_factors: np.concatenate([get_errors(log_factors), PRIOR_WEIGHT * log_factors])
    log_factors = optimize.least_squares(get_residuals, np.zeros(len(priors)), loss="soft_l1", f_scale=OUTLIER_SCALE).x
    median, high = np.exp(np.quantile(abs(get_errors(log_factors)), [0.5, 0.9]))
    print(f"{prefix}: {len(samples)} samples, median error {median:.2f}x, 90th percentile {high:.2f}x")
    return {term: prior * factor for (term, prior), factor in zip(priors.items(), np.exp(log_factors), strict=True)}


def write_constants(constants):
    path = Path(cpu_constants.__file__)
    header = path.read_text().partition("{")[0]
    entries = "".join(f'    "{term}": {seconds:.3g},\n' for term, seconds in sorted(constants.items()))
    path.write_text(f"{header}{{\n{entries}}}\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["measure", "fit"])
    parser.add_argument("timings_path", type=Path)
    options = parser.parse_args()
    if options.command == "measure":
        with options.timings_path.open("w", buffering=1) as output:
            for key in list_program_keys():
                print(json.dumps(measure_program(key)), file=output)
        return
    records = list(map(json.loads, options.timings_path.read_text().splitlines()))
    xla_constants = fit_constants([(count_lax_terms(record), record["lax"]) for record in records], "xla_")
    kernel_constants = fit_constants([sample for record in records for sample in record["kernels"]], "kernel_")
    write_constants(cpu_constants.SECONDS | xla_constants | kernel_constants)


if __name__ == "__main__":
    main()
