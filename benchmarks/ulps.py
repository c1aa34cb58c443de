"""Print the maximum error of each function in a kernel, beside XLA's: `python -m benchmarks.ulps [name ...]`.

The reference for elementary functions is NumPy's long double, which is precise enough for float64 on x86 and on Linux
for ARM. The reference for special functions is SciPy in float32 and mpmath in float64.
"""

import argparse
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import lax

from tests.kernels.helpers import in_kernel

HALF_PI = np.arctan(np.longdouble(1)) * 2
PI, LN2 = 2 * HALF_PI, np.log(np.longdouble(2))
# Errors above this are counted separately: they are wrong special values or a complete loss of accuracy.
MAX_REPORTED_ULPS = 1000
# mpmath is slow, so it gets this fraction of the arguments.
MPMATH_FRACTION = 1 / 250


def compute_erf(x):
    """Sum a series whose terms all have one sign."""
    x = np.clip(x, -7, 7)
    term = total = x
    for k in range(1, 150):
        term = term * (2 * x * x / (2 * k + 1))
        total = total + term
    return total * np.exp(-x * x) / np.sqrt(HALF_PI / 2)


def compute_sinpi(x):
    remainder = x - np.round(x)
    return np.where(remainder == 0, 0 * x, np.sin(PI * remainder) * (1 - 2 * np.mod(np.round(x), 2)))


def compute_cospi(x):
    return compute_sinpi(0.5 - abs(np.fmod(x, 2))) + 0


# Each name has the function in JAX, which is None if this version lacks it, and the reference in long double.
ELEMENTARY_FUNCTIONS = {
    "exp": (lax.exp, np.exp),
    "exp2": (lax.exp2, np.exp2),
    "expm1": (lax.expm1, np.expm1),
    "exp2m1": (getattr(lax, "exp2m1", None), lambda x: np.where(abs(x) < 1, np.expm1(x * LN2), np.exp2(x) - 1)),
    "log": (lax.log, np.log),
    "log2": (getattr(lax, "log2", None), np.log2),
    "log10": (jnp.log10, np.log10),
    "log1p": (lax.log1p, np.log1p),
    "log2p1": (getattr(lax, "log2p1", None), lambda x: np.log1p(x) / LN2),
    "logistic": (lax.logistic, lambda x: 1 / (1 + np.exp(-x))),
    "sinh": (lax.sinh, np.sinh),
    "cosh": (lax.cosh, np.cosh),
    "tanh": (lax.tanh, np.tanh),
    "asinh": (lax.asinh, np.arcsinh),
    "acosh": (lax.acosh, np.arccosh),
    "atanh": (lax.atanh, np.arctanh),
    "sin": (lax.sin, np.sin),
    "cos": (lax.cos, np.cos),
    "tan": (lax.tan, np.tan),
    "asin": (lax.asin, np.arcsin),
    "acos": (lax.acos, np.arccos),
    "atan": (lax.atan, np.arctan),
    "atan2": (lax.atan2, np.arctan2),
    "sinpi": (getattr(lax, "sinpi", None), compute_sinpi),
    "cospi": (getattr(lax, "cospi", None), compute_cospi),
    "tanpi": (getattr(lax, "tanpi", None), lambda x: compute_sinpi(x) / compute_cospi(x)),
    "asinpi": (getattr(lax, "asinpi", None), lambda x: np.arcsin(x) / PI),
    "acospi": (getattr(lax, "acospi", None), lambda x: np.arccos(x) / PI),
    "atanpi": (getattr(lax, "atanpi", None), lambda x: np.arctan(x) / PI),
    "atan2pi": (getattr(lax, "atan2pi", None), lambda y, x: np.arctan2(y, x) / PI),
    "sqrt": (lax.sqrt, np.sqrt),
    "rsqrt": (lax.rsqrt, lambda x: 1 / np.sqrt(x)),
    "cbrt": (lax.cbrt, np.cbrt),
    "pow": (lax.pow, np.power),
    "rem": (lax.rem, np.fmod),
    "erf": (lax.erf, compute_erf),
}
BINARY_FUNCTIONS = ("pow", "atan2", "atan2pi", "rem")

# Each name has the function in JAX, in SciPy and in mpmath (passed as `mp`), and the interval of each operand.
SPECIAL_FUNCTIONS = {
    "erfc": (lax.erfc, scipy.special.erfc, lambda mp, x: mp.erfc(x), [(-6, 27)]),
    "erf_inv": (lax.erf_inv, scipy.special.erfinv, lambda mp, x: mp.erfinv(x), [(-1, 1)]),
    "lgamma": (lax.lgamma, scipy.special.gammaln, lambda mp, x: mp.loggamma(x).real, [(-30, 200)]),
    "digamma": (lax.digamma, scipy.special.digamma, lambda mp, x: mp.digamma(x), [(-30, 200)]),
    "bessel_i0e": (lax.bessel_i0e, scipy.special.i0e, lambda mp, x: mp.besseli(0, x) / mp.exp(abs(x)), [(-50, 50)]),
    "bessel_i1e": (lax.bessel_i1e, scipy.special.i1e, lambda mp, x: mp.besseli(1, x) / mp.exp(abs(x)), [(-50, 50)]),
    "polygamma": (
        lambda n, x: lax.polygamma(lax.ceil(n), x),
        lambda n, x: scipy.special.polygamma(np.ceil(n), x),
        lambda mp, n, x: mp.polygamma(int(mp.ceil(n)), x),
        [(0, 4), (0, 50)],
    ),
    "zeta": (lax.zeta, scipy.special.zeta, lambda mp, s, q: mp.zeta(s, q), [(1, 10), (0, 20)]),
    "igamma": (lax.igamma, scipy.special.gammainc, lambda mp, a, x: mp.gammainc(a, 0, x, True), [(0, 10)] * 2),
    "igammac": (lax.igammac, scipy.special.gammaincc, lambda mp, a, x: mp.gammainc(a, x, mp.inf, True), [(0, 10)] * 2),
    "igamma_grad_a": (
        lax.igamma_grad_a,
        None,
        lambda mp, a, x: mp.diff(lambda a: mp.gammainc(a, 0, x, True), a),
        [(0, 10)] * 2,
    ),
    "betainc": (
        lax.betainc,
        scipy.special.betainc,
        lambda mp, a, b, x: mp.betainc(a, b, 0, x, True),
        [(0, 10), (0, 10), (0, 1)],
    ),
}
FUNCTIONS = {name: row[0] for name, row in (ELEMENTARY_FUNCTIONS | SPECIAL_FUNCTIONS).items() if row[0]}


def flush_subnormals(x):
    return np.where(abs(x) < np.finfo(x.dtype).tiny, np.copysign(0, x).astype(x.dtype), x)


def get_edge_cases(dtype):
    """Return special values, and both sides of each threshold at which an exponential overflows or underflows."""
    info = np.finfo(dtype)
    log_max = np.log(info.max)
    limits = np.array([log_max, log_max + LN2, -np.log(info.tiny), info.maxexp, -info.minexp, 1], dtype)
    neighbors = [np.nextafter(limits, dtype(toward)) for toward in (0, np.inf)]
    # The last is as near to a multiple of pi / 2 as a float of its type gets.
    worst_case = 16367173 * 2.0**72 if info.bits == 32 else 6381956970095103 * 2.0**797
    magnitudes = np.array(
        [0, 0.5, 2, 3, np.inf, np.nan, info.max, info.tiny, *limits, *np.ravel(neighbors), worst_case], dtype
    )
    return np.concatenate([magnitudes, -magnitudes])


def draw_floats(generator, dtype, count):
    """Draw `count` normal floats from each of five distributions."""
    samples = [
        np.frombuffer(generator.bytes(count * np.dtype(dtype).itemsize), dtype),
        generator.uniform(-2, 2, count),
        generator.normal(size=count) * np.exp(generator.uniform(-8, 8, count)),
        generator.uniform(-1.1, 1.1, count) * np.log(np.finfo(dtype).max),
        generator.choice([-1, 1], count)
        + generator.normal(size=count) * np.finfo(dtype).eps ** generator.random(count),
    ]
    return flush_subnormals(np.concatenate(samples).astype(dtype))


def draw_from_interval(generator, dtype, count, low, high):
    """Draw uniformly, and with more density near zero (or `low`, if it is positive) and near `high`."""
    uniform, center = generator.uniform(low, high, (3, count)), max(low, 0)
    scales = np.exp(generator.uniform(-10, 0, (2, count)))
    samples = [uniform[0], center + (uniform[1] - center) * scales[0], high + (uniform[2] - high) * scales[1]]
    x = generator.permutation(np.concatenate(samples)).astype(dtype)
    return np.clip(x, np.nextafter(dtype(low), dtype(high)), np.nextafter(dtype(high), dtype(low)))


@np.errstate(all="ignore")
def draw_operands(name, dtype, count, seed=0):
    """Return a few times `count` random operands for `name`, and all edge cases if it is an elementary function."""
    generator = np.random.default_rng(seed)
    if name in SPECIAL_FUNCTIONS:
        _, scipy_function, _, intervals = SPECIAL_FUNCTIONS[name]
        count = count if scipy_function and dtype == np.float32 else max(1, int(count * MPMATH_FRACTION))
        return [draw_from_interval(generator, dtype, count, *interval) for interval in intervals]
    x, y = draw_floats(generator, dtype, count), draw_floats(generator, dtype, count)
    if name in ("sin", "cos", "tan"):
        multiples = np.floor(np.exp(generator.uniform(0, np.finfo(dtype).nmant * np.log(2), count))) * HALF_PI
        x = np.concatenate([x, multiples.astype(dtype)])
    if name not in BINARY_FUNCTIONS:
        return [np.concatenate([get_edge_cases(dtype), x])]
    if name == "pow":
        # Exponents that spread the results over the whole range, and integer exponents, for negative bases.
        wide_exponents = generator.uniform(-1, 1, len(x)) * np.log(np.finfo(dtype).max) / np.log(abs(x))
        x, y = (
            np.concatenate([x, abs(x), x]),
            np.concatenate([y, wide_exponents, np.round(wide_exponents)]).astype(dtype),
        )
    pairs = np.array(list(itertools.product(get_edge_cases(dtype), repeat=2)))
    return [np.concatenate([pairs[:, 0], x]), np.concatenate([pairs[:, 1], y])]


@np.errstate(all="ignore")
def compute_reference(name, operands):
    """Return the result of the function `name` in a type that is wider than the operands'."""
    if name in ELEMENTARY_FUNCTIONS:
        return ELEMENTARY_FUNCTIONS[name][1](*(x.astype(np.longdouble) for x in operands))
    _, scipy_function, mpmath_function, _ = SPECIAL_FUNCTIONS[name]
    if scipy_function and operands[0].dtype == np.float32:
        return scipy_function(*(x.astype(np.float64) for x in operands))
    import mpmath  # The tests run without it.

    with mpmath.workdps(40):
        rows = zip(*(map(mpmath.mpf, x.tolist()) for x in operands), strict=True)
        return np.array([np.longdouble(str(mpmath_function(mpmath, *row))) for row in rows])


@np.errstate(all="ignore")
def compute_errors(result, exact, has_subnormals=False):
    """Return the errors in ulps. A wrong NaN, infinity or sign of zero is an infinite error."""
    result = np.asarray(result)
    rounded, info = exact.astype(result.dtype), np.finfo(result.dtype)
    if not has_subnormals:
        result, rounded = flush_subnormals(result), flush_subnormals(rounded)
    is_equal = ((result == rounded) & (np.signbit(result) == np.signbit(rounded))) | (
        np.isnan(result) & np.isnan(rounded)
    )
    ulp = np.ldexp(np.longdouble(info.eps), np.frexp(np.maximum(abs(rounded), info.tiny))[1] - 1)
    is_regular = np.isfinite(rounded) & (rounded != 0) & np.isfinite(result)
    return np.where(is_regular, abs(result - exact) / ulp, np.where(is_equal, 0, np.inf)).astype(float)


def format_errors(errors):
    is_wrong = errors > MAX_REPORTED_ULPS
    return f"{errors[~is_wrong].max():.2f}" + (f" ({is_wrong.sum()} wrong)" if is_wrong.any() else "")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(FUNCTIONS))
    parser.add_argument("--count", type=int, default=250_000, help="random arguments from each distribution")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    print("| Function | float32 | XLA | float64 | XLA |\n|---|---|---|---|---|")
    for name in options.names:
        cells = []
        for dtype in (np.float32, np.float64):
            operands = draw_operands(name, dtype, options.count)
            exact = compute_reference(name, operands)
            results = [compile_function(FUNCTIONS[name])(*operands) for compile_function in (in_kernel, jax.jit)]
            cells += [format_errors(compute_errors(result, exact)) for result in results]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
