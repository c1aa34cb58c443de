"""The slowest parameterized tests run only some of their cases, unless pytest is given `--exhaustive`."""

import collections

# The number of cases of each test, by its file.
CASE_COUNTS = {
    "differential/test_slice.py": {"test_a_random_program": 14},
    "fuzz/test_slice.py": {"test_a_random_loop_in_tiles_agrees_with_lax": 6},
    "ir/test_sweep.py": {"test_against_lax": 3},
    "kernels/test_array_operations.py": {"test_reductions_and_dots": 4, "test_indices_out_of_range": 4},
    "kernels/test_batches.py": {"test_derivatives": 5, "test_samplers_draw_what_jax_draws": 1},
    "kernels/test_equinox.py": {"test_solver_matches_lax": 2},
    "kernels/test_gradient_pairs.py": {
        "test_diffrax_gradients_match_forward_mode": 1,
        "test_the_other_adjoints_give_the_exact_gradient": 1,
        "test_unsupported_operation_in_one_pass_keeps_both_in_xla": 3,
        "test_separately_compiled_passes_agree": 2,
        "test_disable_passes_applies_where_the_loop_is_differentiated": 2,
    },
    "kernels/test_library_fourier.py": {"test_one_axis": 4},
    "kernels/test_memory_safety.py": {"test_guard_pages": 8},
    "ops/test_conformance.py": {
        f"test_{name}_on_cpu": 4
        for name in ("grad_of_grad", "jvp_of_grad", "grad_of_jvp", "grad_of_vmap", "vmap_of_grad", "grad_of_remat")
    },
    "passes/test_limits.py": {"test_memory_is_close_to_lax": 6},
    "passes/test_passes.py": {"test_several_blocks_and_a_remainder": 2},
    "platforms/test_accelerators.py": {"test_benchmark_lowers_for_cuda_and_tpu": 16},
    "programs/test_install.py": {"test_loops_that_appear_at_lowering": 1},
    "programs/test_optimize.py": {"test_clients": 2},
    "rules/test_vmap.py": {
        "test_switch": 3,
        "test_buffer_writes_are_masked": 4,
        "test_one_expensive_branch": 1,
        "test_while": 2,
        "test_sharded_batch_is_not_gathered": 5,
    },
}


def find_omitted_items(items):
    """The cases that run are evenly spaced, from the first."""
    cases = collections.defaultdict(list)
    for item in items:
        if count := CASE_COUNTS.get(f"{item.path.parent.name}/{item.path.name}", {}).get(item.originalname):
            cases[item.path, item.originalname, count].append(item)
    omitted = set()
    for (_, _, count), group in cases.items():
        indices = {i * len(group) // count for i in range(count)}
        omitted.update(item for i, item in enumerate(group) if i not in indices)
    return omitted
