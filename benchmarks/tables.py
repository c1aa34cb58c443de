"""Record benchmark results in docs/benchmarks.csv, and generate the tables of docs/performance.md from that file."""

import csv
import re
import statistics
from pathlib import Path
from typing import NamedTuple

import jax

import stagedflow
from benchmarks.groups import expand_families

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
RECORDS_PATH, PAGE_PATH = DOCS_DIRECTORY / "benchmarks.csv", DOCS_DIRECTORY / "performance.md"
_MARKED_SECTION = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end table -->)", re.DOTALL)
_HEADER = ["Work", "Command", "Programs", "Speed-up", "Worst", "Best", "First call", "Release, JAX"]

# The rows of each table: a description, and the arguments of `python -m benchmarks` that measure it.
TABLES = {
    "summary": {
        "Single loops and their gradients": "single_loops",
        "Loops and branches under `vmap`": "vmapped_loops",
        "Loops over whole arrays": "array_axes coupled",
        "The same, written after tuning": "array_fields",
        "Library code that was used for tuning": "libraries --install",
        "Jobs from other libraries' tutorials": "tutorials --install",
        "Calls outside `jit`": "eager",
    },
    "single_loops": {
        "Filters, smoothers and their gradients": "time_series",
        "Physical simulations": "integrators",
        "Recurrent networks and training loops": "networks",
        "Loops that draw random numbers": "samplers",
        "Iterative linear algebra": "solvers",
        "Dynamic programming": "dynamic_programming",
    },
    "vmapped_loops": {
        "Many runs of one small simulation": "ensembles",
        "Their gradients": "ensemble_gradients",
        "Batch elements that differ in branches or trip counts": "divergent_batches",
    },
    "array_loops": {
        "A batch axis, with no `vmap`": "array_axes",
        "One large state whose elements interact": "coupled",
        "Written after tuning, in `float64`": "array_fields --x64",
    },
    "libraries": {
        "Diffrax, Optimistix, Lineax, L-BFGS": "solver_libraries --install",
        "BlackJAX, NumPyro, Dynamax": "inference_libraries --install",
        "Flax, Optax, Gymnax, MJX": "learning_libraries --install",
        "All three with `optimize`": "libraries",
    },
    "other_groups": {
        "Associative scans": "associative_scans",
        "While-loop gradients, against Equinox": "while_gradients",
        "Programs that an optimizer could make slower": "hazards",
        "Loops that a kernel or a pass could make slower": "slowdowns",
    },
}


class Record(NamedTuple):
    """One row of the CSV file. `flags` are the command-line flags that change what is measured."""

    group: str
    flags: str
    program: str
    speedup: str
    first_call_ratio: str  # empty if it was not recorded
    release: str
    jax_version: str


def read_records(path):
    with path.open(newline="") as file:
        return [Record(**row) for row in csv.DictReader(file)]


def write_records(path, records):
    with path.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([Record._fields, *records])


def create_records(results, flags):
    """`results` maps each group to the `Result` of each of its programs."""
    versions = ".".join(stagedflow.__version__.split(".")[:2]), jax.__version__
    return [
        Record(group, " ".join(flags), name, f"{result.speedup:.2f}", f"{result.first_call_ratio:.2f}", *versions)
        for group, group_results in results.items()
        for name, result in group_results.items()
    ]


def merge_records(old_records, new_records, programs):
    """Keep the newest record of each measurement. `programs` maps each group to the programs that still exist."""
    newest = {(record.group, record.flags, record.program): record for record in (*old_records, *new_records)}
    return [record for record in newest.values() if record.program in programs.get(record.group, ())]


def format_ratio(ratio):
    return f"{ratio:.2f}" if ratio < 2 else f"{ratio:.1f}" if ratio < 9.95 else f"{ratio:.0f}"


def summarize_records(records, arguments):
    """Return the table cells for the records that `python -m benchmarks <arguments>` measures."""
    flags = " ".join(word for word in arguments.split() if word.startswith("--"))
    groups = expand_families(arguments.split())
    selected = [record for record in records if record.group in groups and record.flags == flags]
    if not selected:
        raise ValueError(f"there is no record of `python -m benchmarks {arguments}`")
    speedups = [float(record.speedup) for record in selected]
    first_call_ratios = [record.first_call_ratio for record in selected]
    return [
        str(len(selected)),
        f"**{format_ratio(statistics.geometric_mean(speedups))}**",
        format_ratio(min(speedups)),
        format_ratio(max(speedups)),
        f"{max(map(float, first_call_ratios)):.1f}" if all(first_call_ratios) else "",
        "; ".join(sorted({f"{record.release}, {record.jax_version}" for record in selected})),
    ]


def format_table(name, records):
    rows = [
        [description, f"`{arguments}`", *summarize_records(records, arguments)]
        for description, arguments in TABLES[name].items()
    ]
    return "".join(f"| {' | '.join(row)} |\n" for row in (_HEADER, ["---"] * len(_HEADER), *rows))


def replace_tables(page_text, records):
    return _MARKED_SECTION.sub(lambda match: f"{match[1]}\n{format_table(match[2], records)}\n{match[3]}", page_text)


def write_tables(new_records, programs):
    records = merge_records(read_records(RECORDS_PATH), new_records, programs)
    write_records(RECORDS_PATH, records)
    PAGE_PATH.write_text(replace_tables(PAGE_PATH.read_text(encoding="utf-8"), records), encoding="utf-8")
