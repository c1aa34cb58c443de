"""A batch sharded over all devices, in each of JAX's three modes. `JAX_NUM_CPU_DEVICES=4` creates four CPU devices."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import AxisType

from benchmarks.programs import divergent_batches, draw_normal, time_series


def filters(flow):
    compute_evidence, (F, H, _) = time_series.kalman(flow)
    return jax.vmap(compute_evidence, (None, None, 0)), (F, H, draw_normal(0, 256, 200, 2))


def random_walks(flow):
    def run_walk(log_scale, key):
        step = lambda x, key: (x + jnp.exp(log_scale) @ jax.random.normal(key, x.shape) - x / 10, None)
        return flow.scan(step, 0 * jax.random.normal(key, (8,)), jax.random.split(key, 500))[0]

    return jax.vmap(run_walk, (None, 0)), (draw_normal(0, 8, 8), jax.random.split(jax.random.key(0), 64))


def shard_program(program, replicated_count, mode, flow):
    """The first `replicated_count` arguments of `program` are replicated."""
    f, args = program(flow)
    axis_type = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((jax.device_count(),), ("batch",), axis_types=(axis_type,))
    specs = tuple(jax.P() if i < replicated_count else jax.P("batch") for i in range(len(args)))
    if mode == "shard_map":  # lax's vmap of a branch fails the varying-axes check
        f = jax.shard_map(f, mesh=mesh, in_specs=specs, out_specs=jax.P("batch"), check_vma=False)

    def run(*args):
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return f(*args)

    return run, tuple(jax.device_put(x, jax.NamedSharding(mesh, spec)) for x, spec in zip(args, specs, strict=True))


CASES = {
    "filters": (filters, 2),
    "random walks": (random_walks, 1),
    "experts": (partial(divergent_batches.experts, 1024), 1),
    "relaxation": (partial(divergent_batches.relaxation, 8192), 1),
}
PROGRAMS = {
    f"{name}, {mode}": partial(shard_program, *case, mode)
    for mode in ("automatic", "explicit", "shard_map")
    for name, case in CASES.items()
    if (name, mode) != ("relaxation", "explicit")  # lax raises an error
}
