"""The programs that are compiled and compared with lax. Each group is a module of `benchmarks.programs`."""

import importlib

FAMILIES = {
    "single_loops": ["time_series", "integrators", "networks", "samplers", "solvers", "dynamic_programming"],
    "vmapped_loops": ["ensembles", "ensemble_gradients", "divergent_batches"],
    "libraries": ["solver_libraries", "inference_libraries", "learning_libraries"],
}
GROUPS = [
    *(group for family in FAMILIES.values() for group in family),
    "array_axes",
    "coupled",
    "array_fields",
    "tutorials",
    "associative_scans",
    "hazards",
    "slowdowns",
    "devices",
]
# Rounding may change the branches of a few batch elements, so only this fraction must agree in these groups.
ENSEMBLE_MIN_FRACTION = 0.95
_CHAOTIC_GROUPS = ["ensembles", "ensemble_gradients", "tutorials", *FAMILIES["libraries"]]


def expand_families(names):
    """Replace each family name in `names` by its groups."""
    return [group for name in names for group in FAMILIES.get(name, [name])]


def get_programs(group):
    return importlib.import_module(f"benchmarks.programs.{group}").PROGRAMS


def get_min_matching_fraction(group):
    return ENSEMBLE_MIN_FRACTION if group in _CHAOTIC_GROUPS else 1.0
