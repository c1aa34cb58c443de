"""Fit the polynomials of the kernels' elementary functions. Needs mpmath.

python tools/fit_polynomials.py > stagedflow/_compiler/frontend/library/coefficients.py
"""

import itertools
import textwrap

import mpmath as mp
import numpy as np

mp.mp.dps = 120
POINT_COUNT = 160
LAWSON_ITERATIONS = 12
HALF_LN2 = mp.log(2) / 2 * 1.001
# The quadrant of a large angle comes from a rounded product, so the reduced angle can exceed pi / 4.
MAX_SQUARED_ANGLE = (mp.pi / 4 + 0.015) ** 2
SQRT2 = mp.sqrt(2)
MAX_SQUARED_ATANH_ARGUMENT = ((SQRT2 - 1) / (SQRT2 + 1)) ** 2 * 1.001


def generate_problems(dtype):
    """Yield each name, the definition of P, the target function, its interval, and the tolerance in half ulps of 1.

    The target function returns the exact value of P, and the relative error of the result per unit of error in P.
    """
    is_float32 = dtype == np.float32
    erf_end = 4 if is_float32 else 6

    def exp(r):
        return (mp.expm1(r) - r) / r**2, r**2 / mp.exp(r)

    def expm1(r):
        return exp(r)[0], r**2 / mp.expm1(r)

    def exp2(r):
        return (2**r - 1) / r, r / 2**r

    def atanh(z):
        return 2 * (mp.atanh(z**0.5) / z**0.5 - 1) / z, z / 2

    def atanh_tail(z):
        return (atanh(z)[0] - mp.mpf(2) / 3) / z, z**2 / 2

    def make_odd_target(f):
        return lambda z: ((f(z**0.5) / z**0.5 - 1) / z, z**1.5 / f(z**0.5))

    def cos(z):
        return (mp.cos(z**0.5) - 1) / z, z / mp.cos(z**0.5)

    def erf(z):
        return mp.erf(z**0.5) / z**0.5 - 1, z**0.5 / mp.erf(z**0.5)

    def erfc(t):
        return mp.log(mp.erfc(t + 1)), mp.erfc(t + 1)

    yield "EXP", "exp(r) = 1 + r + r^2 P(r)", exp, (-HALF_LN2, HALF_LN2), 0.15
    yield "EXPM1", "expm1(r) = r + r^2 P(r)", expm1, (-HALF_LN2, HALF_LN2), 0.3
    yield "EXP2", "2^r = 1 + r P(r)", exp2, (-0.5, 0.5), 0.3
    # A power multiplies this error by as much as the logarithm of the largest float.
    tolerance = 0.2 / np.log(np.finfo(dtype).max)
    yield (
        "ATANH_TAIL",
        "2 atanh(s) = 2 s + 2/3 s^3 + s^5 P(s^2)",
        atanh_tail,
        (0, MAX_SQUARED_ATANH_ARGUMENT),
        tolerance,
    )
    yield "SIN", "sin(r) = r + r^3 P(r^2)", make_odd_target(mp.sin), (0, MAX_SQUARED_ANGLE), 0.2
    yield "COS", "cos(r) = 1 + r^2 P(r^2)", cos, (0, MAX_SQUARED_ANGLE), 0.2
    yield "ASIN", "asin(s) = s + s^3 P(s^2)", make_odd_target(mp.asin), (0, 0.25), 0.1
    yield "ATAN", "atan(t) = t + t^3 P(t^2)", make_odd_target(mp.atan), (0, 1), 0.4
    yield "ERF", "erf(x) = x + x P(x^2)", erf, (0, 1), 0.6
    yield "LOG_ERFC", "log(erfc(1 + t)) = P(t)", erfc, (0, erf_end - 1), 0.3
    yield "CBRT", "cbrt(m) = P(m), roughly", lambda m: (mp.cbrt(m), 1 / mp.cbrt(m)), (1, 8), 4e-3 / np.finfo(dtype).eps


def solve_least_squares(xs, ys, weights, fixed, term_count):
    """Return the `term_count` coefficients that start with `fixed` and minimize the weighted squared error."""
    free_powers = range(len(fixed), term_count)
    residuals = [w * (y - evaluate_polynomial(fixed, x)) for x, y, w in zip(xs, ys, weights, strict=True)]
    powers = [[x**k for x in xs] for k in range(2 * term_count)]
    moments = [mp.fdot(weights, row) for row in powers]
    matrix = mp.matrix([[moments[i + j] for j in free_powers] for i in free_powers])
    return [*fixed, *mp.lu_solve(matrix, [mp.fdot(residuals, powers[i]) for i in free_powers])]


def evaluate_polynomial(coefficients, x):
    return mp.fsum(c * x**k for k, c in enumerate(coefficients))


def fit_polynomial(function, interval, tolerance, dtype):
    """Return the shortest polynomial with coefficients in `dtype` that meets `tolerance`, and its error."""
    low, high = map(mp.mpf, interval)
    xs = [low + (high - low) * (1 + mp.cospi((k + 0.5) / POINT_COUNT)) / 2 for k in range(POINT_COUNT)]
    ys, scales = zip(*map(function, xs), strict=True)

    def compute_errors(coefficients):
        unit = float(np.finfo(dtype).eps) / 2
        return [
            abs(scale * (evaluate_polynomial(coefficients, x) - y)) / unit
            for x, y, scale in zip(xs, ys, scales, strict=True)
        ]

    for term_count in itertools.count(2):
        weights = [scale**2 for scale in scales]
        if max(compute_errors(solve_least_squares(xs, ys, weights, [], term_count))) > 8 * tolerance:
            continue
        # Lawson's iteration: weighting each point by its error converges to the minimax polynomial.
        for _ in range(LAWSON_ITERATIONS):
            errors = compute_errors(solve_least_squares(xs, ys, weights, [], term_count))
            weights = [weight * error / max(errors) for weight, error in zip(weights, errors, strict=True)]
        # Round one coefficient at a time, so that the later ones compensate for its error.
        rounded = []
        for k in range(term_count):
            rounded.append(float(dtype(float(solve_least_squares(xs, ys, weights, rounded, term_count)[k]))))
        if max(compute_errors(rounded)) <= tolerance:
            return rounded, max(compute_errors(rounded))


def main():
    tables = {}
    for dtype in (np.float32, np.float64):
        for name, definition, function, interval, tolerance in generate_problems(dtype):
            tables.setdefault((name, definition), {})[np.finfo(dtype).bits] = fit_polynomial(
                function, interval, tolerance, dtype
            )[0]
    print('"""Polynomials by the width of the float, lowest power first. Written by tools/fit_polynomials.py."""')
    print("\n# fmt: off")
    for (name, definition), table in tables.items():
        print(f"# {definition}\n{name} = {{")
        for bits, coefficients in table.items():
            text = ", ".join(str(np.dtype(f"float{bits}").type(c)) for c in coefficients)
            print(textwrap.fill(f"{bits}: [{text}],", 120, initial_indent=" " * 4, subsequent_indent=" " * 9))
        print("}")


if __name__ == "__main__":
    main()
