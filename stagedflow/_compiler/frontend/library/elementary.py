"""The elementary functions by their names in StableHLO or in JAX, each on float32 or float64 scalars.

They require each operation to be rounded as written, with no FMA contraction.
"""

from stagedflow._compiler.frontend.library import exponentials, hyperbolic, logarithms, powers, trigonometry
from stagedflow._compiler.frontend.library.scalars import ScalarFunction, wrap_for_arrays

FUNCTIONS: dict[str, ScalarFunction] = {
    "acos": wrap_for_arrays(trigonometry.acos),
    "asin": wrap_for_arrays(trigonometry.asin),
    "atan2": wrap_for_arrays(trigonometry.atan2),
    "cbrt": wrap_for_arrays(powers.cbrt),
    "cosh": wrap_for_arrays(hyperbolic.cosh),
    "erf": wrap_for_arrays(exponentials.erf),
    "exp2": wrap_for_arrays(exponentials.exp2),
    "exponential": wrap_for_arrays(exponentials.exp),
    "exponential_minus_one": wrap_for_arrays(exponentials.expm1),
    # StableHLO's `power` on integers of any width.
    "integer_power": wrap_for_arrays(powers.integer_power),
    "log": wrap_for_arrays(logarithms.log),
    "log2": wrap_for_arrays(logarithms.log2),
    "log_plus_one": wrap_for_arrays(logarithms.log1p),
    "logistic": wrap_for_arrays(exponentials.logistic),
    "power": wrap_for_arrays(powers.power),
    "remainder": wrap_for_arrays(powers.remainder),
    "rsqrt": wrap_for_arrays(powers.rsqrt),
    # The two share the argument reduction, and programs often need both.
    "sine_and_cosine": wrap_for_arrays(trigonometry.sin_and_cos),
    "sinh": wrap_for_arrays(hyperbolic.sinh),
    "tan": wrap_for_arrays(trigonometry.tan),
    "tanh": wrap_for_arrays(hyperbolic.tanh),
}
