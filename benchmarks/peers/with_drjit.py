"""The ensembles in Dr.Jit, on its LLVM back end."""

import drjit as dr
from drjit.llvm import Array3f, Float, Int

from benchmarks.programs import index_by_name


def adaptive_odes(r):
    field = lambda y: Array3f(10 * (y[1] - y[0]), y[0] * (r - y[2]) - y[1], y[0] * y[1] - 8 / 3 * y[2])

    def step(t, h, y):
        h = dr.minimum(h, 1 - t)
        a = field(y)
        b = field(y + h / 2 * a)
        c = field(y + 0.75 * h * b)
        z = y + h * (2 * a + 3 * b + 4 * c) / 9
        error = h * (-5 / 72 * a + b / 12 + c / 9 - field(z) / 8) / (1e-5 + 1e-5 * abs(z))
        error = dr.sqrt(dr.squared_norm(error) / 3)
        h_next = h * dr.clip(0.9 * (error + 1e-9) ** (-1 / 3), 0.2, 5)
        return dr.select(error < 1, t + h, t), h_next, dr.select(error < 1, z, y)

    return dr.while_loop((Float(0), Float(1e-3), Array3f(1, 0, 0)), lambda t, h, y: t < 1, step)[2]


def orbits(e, mean):
    residual = lambda x: x - e * dr.sin(x) - mean
    return dr.while_loop(
        (Float(dr.pi),), lambda x: abs(residual(x)) > 1e-5, lambda x: (x - residual(x) / (1 - e * dr.cos(x)),)
    )[0]


def ray_marching(u, v):
    hypot = lambda a, b: dr.sqrt(a * a + b * b)
    distance = lambda p: dr.minimum(hypot(hypot(p[0], p[2] - 4) - 1, p[1]) - 0.3, p[1] + 1)
    ray = dr.normalize(Array3f(u, v, 1))
    should_continue = lambda i, t: (i < 100) & (t < 20) & (distance(t * ray) > 1e-3)
    return dr.while_loop((Int(0), Float(0)), should_continue, lambda i, t: (i + 1, t + distance(t * ray)))[1]


def build_runner(name, arrays):
    """Return a function and its arguments. `dr.freeze` caches the trace, like `jax.jit`."""
    frozen = dr.freeze(PROGRAMS[name])

    def run(*args):
        dr.eval(result := frozen(*args))
        dr.sync_thread()
        return result.numpy().T

    return run, [Float(x) for x in arrays]


PROGRAMS = index_by_name(adaptive_odes, orbits, ray_marching)
