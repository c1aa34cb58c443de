"""Print the speed-up of stagedflow over its baselines: `python -m benchmarks [group ...]`."""

import argparse
import importlib
import re
import sys

import jax

import stagedflow
from benchmarks import against_lax, groups, tables, while_gradients
from benchmarks.against_lax import create_benchmarks
from benchmarks.timing import compare_run_times, format_summary, measure_first_call


def compare_progress_bar(options):
    """A loop that runs for about a second."""
    step = lambda _, x: jax.numpy.sin(x) + 0.1
    measure_loop = lambda has_progress_bar: measure_first_call(
        lambda x: stagedflow.fori_loop(0, 60_000_000, step, x, progress=has_progress_bar), (1.0,)
    )
    return compare_run_times(measure_loop(False), measure_loop(True), options.rounds)


BENCHMARKS = {
    group: create_benchmarks(groups.get_programs(group), min_fraction=groups.get_min_matching_fraction(group))
    for group in groups.GROUPS
} | {
    "eager": create_benchmarks(groups.get_programs("eager"), against_lax.compare_eager),
    "progress": {"overhead of a progress bar": compare_progress_bar},
    "while_gradients": while_gradients.FASTER_KIND_BENCHMARKS,
    "equal_checkpoints": while_gradients.EQUAL_CHECKPOINT_BENCHMARKS,
}
# These modules print their own tables.
MODULES = ["tracing", "scaling", "trees", "defined"]
DEFAULT_GROUPS = ["time_series", "ensembles"]


def run_group(group, options):
    results = {}
    for name, run in BENCHMARKS[group].items():
        if re.search(options.only, name):
            try:
                results[name] = run(options)
            except ModuleNotFoundError as error:
                print(f"{name:36} skipped: {error.name} is not installed", flush=True)
            else:
                print(f"{name:36} {results[name]}", flush=True)
    if results:
        print(f"{group}, geometric means: {format_summary(results)}")
    print(flush=True)
    return results


def parse_options():
    choices = [*BENCHMARKS, *MODULES]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    names = ", ".join([*groups.FAMILIES, *choices])
    parser.add_argument("groups", nargs="*", default=DEFAULT_GROUPS, help=f"all, or some of: {names}")
    parser.add_argument("--only", default="", help="only the programs whose names match this regular expression")
    parser.add_argument("--rounds", type=int, default=5, help="the number of timing rounds (default: %(default)s)")
    parser.add_argument("--install", action="store_true", help="measure the lax program after install()")
    parser.add_argument("--x64", action="store_true", help="the ensembles that have several sizes use float64")
    parser.add_argument("--chart", help="draw the speed-ups in this image file")
    parser.add_argument(
        "--write-tables",
        action="store_true",
        help="record the results in docs/benchmarks.csv, and regenerate the tables of docs/performance.md",
    )
    options = parser.parse_args()
    if options.groups == ["all"]:
        options.groups = groups.GROUPS if options.install else choices
    options.groups = groups.expand_families(options.groups)
    for group in options.groups:
        if group not in choices:
            parser.error(f"there is no group {group!r}")
        if options.install and group not in groups.GROUPS:
            parser.error(f"--install needs compiled programs whose baseline is lax, which {group!r} does not have")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.write_tables and (platform := jax.default_backend()) != "cpu":
        parser.error(f"--write-tables records CPU results, but JAX's default backend is {platform!r}")
    return options


def main():
    options = parse_options()
    title = f"JAX {jax.__version__} on {jax.devices()[0].device_kind}{', after install()' if options.install else ''}"
    print(title, end="\n\n")
    results = {group: run_group(group, options) for group in options.groups if group in BENCHMARKS}
    for module in (group for group in options.groups if group in MODULES):
        importlib.import_module(f"benchmarks.{module}").main()
    if options.chart:
        importlib.import_module("benchmarks.chart").draw_chart(results, title, options.chart)
    is_correct = all(result.is_correct for group in results.values() for result in group.values())
    if options.write_tables and is_correct:
        flags = [f"--{name}" for name in ("install", "x64") if getattr(options, name)]
        tables.write_tables(tables.create_records(results, flags), BENCHMARKS)
    elif options.write_tables:
        print("The tables were not written, because a result is wrong.", file=sys.stderr)
    return not is_correct


if __name__ == "__main__":
    sys.exit(main())
