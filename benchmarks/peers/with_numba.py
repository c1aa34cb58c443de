"""The ensembles in Numba, parallelized over the batch."""

import numba
import numpy as np

from benchmarks.programs import index_by_name

f32 = np.float32  # a bare Python number would make Numba compute in float64
jit_inline = numba.njit(inline="always", error_model="numpy")
jit_parallel = numba.njit(parallel=True, error_model="numpy")


@jit_inline
def compute_lorenz_field(y, r):
    return f32(10) * (y[1] - y[0]), y[0] * (r - y[2]) - y[1], y[0] * y[1] - f32(8 / 3) * y[2]


@jit_inline
def add_scaled(y, h, a):
    return y[0] + h * a[0], y[1] + h * a[1], y[2] + h * a[2]


@numba.njit(error_model="numpy")
def solve_lorenz(r):
    t, h, y = f32(0), f32(1e-3), (f32(1), f32(0), f32(0))
    while t < 1:
        h = min(h, f32(1) - t)
        a = compute_lorenz_field(y, r)
        b = compute_lorenz_field(add_scaled(y, h / f32(2), a), r)
        c = compute_lorenz_field(add_scaled(y, f32(0.75) * h, b), r)
        z = add_scaled(add_scaled(add_scaled(y, h * f32(2 / 9), a), h * f32(3 / 9), b), h * f32(4 / 9), c)
        d, error = compute_lorenz_field(z, r), f32(0)
        for i in range(3):
            slope = f32(-5 / 72) * a[i] + b[i] / f32(12) + c[i] / f32(9) - d[i] / f32(8)
            scaled_error = h * slope / (f32(1e-5) + f32(1e-5) * abs(z[i]))
            error += scaled_error * scaled_error
        error = np.sqrt(error / f32(3))
        if error < 1:
            t, y = t + h, z
        h *= min(max(f32(0.9) * (error + f32(1e-9)) ** f32(-1 / 3), f32(0.2)), f32(5))
    return y


@jit_parallel
def adaptive_odes(rs):
    out = np.empty((len(rs), 3), f32)
    for n in numba.prange(len(rs)):
        out[n, 0], out[n, 1], out[n, 2] = solve_lorenz(rs[n])
    return out


@jit_parallel
def orbits(es, means):
    out = np.empty_like(es)
    for n in numba.prange(len(es)):
        x, e, mean = f32(np.pi), es[n], means[n]
        while True:
            residual = x - e * np.sin(x) - mean
            if abs(residual) <= f32(1e-5):
                break
            x = x - residual / (f32(1) - e * np.cos(x))
        out[n] = x
    return out


@jit_parallel
def ray_marching(us, vs):
    out = np.empty_like(us)
    for n in numba.prange(len(us)):
        u, v, t = us[n], vs[n], f32(0)
        w = f32(1) / np.sqrt(u * u + v * v + f32(1))
        for _ in range(100):
            x, y, z = t * u * w, t * v * w, t * w - f32(4)
            ring = np.sqrt(x * x + z * z) - f32(1)
            distance = min(np.sqrt(ring * ring + y * y) - f32(0.3), y + f32(1))
            if t >= 20 or distance <= f32(1e-3):
                break
            t += distance
        out[n] = t
    return out


def build_runner(name, arrays):
    """Return a function and its arguments."""
    return PROGRAMS[name], arrays


PROGRAMS = index_by_name(adaptive_odes, orbits, ray_marching)
