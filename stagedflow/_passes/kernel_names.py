"""The name of a kernel's call, which JAX's profiler shows."""

import itertools
import os
import re
from functools import partial

from stagedflow._compat import modules, tables, tracebacks
from stagedflow._compat.tables import Rule
from stagedflow._compiler.kernel import Kernel, kernel_p
from stagedflow._ir import source_lines, walk
from stagedflow._ir.views import view


def get_kernel_name(kernel: Kernel) -> str:
    """Return a name such as `kernel_model_py_12`, with the line that defines the body of the outermost loop.

    For a loop of a library or of a gradient, it has the first line of the user's that the body runs.
    """
    jaxpr = kernel.source.jaxpr
    bodies = [loop.bodies[0] for loop in map(view, jaxpr.eqns) if loop] or [jaxpr]
    definition_lines = list(filter(tracebacks.is_external_line, map(source_lines.get_definition_line, bodies)))
    equations = (eqn for body in bodies for eqn in walk.walk(body))
    equation_lines = (line for eqn in equations for line in tracebacks.iterate_lines(eqn.source_info.traceback))
    line = source_lines.find_user_line(itertools.chain(definition_lines, equation_lines))
    # XLA would take the text after a period for the number that it appends to equal names.
    return re.sub(r"\W+", "_", f"kernel {os.path.basename(line or next(iter(definition_lines), ''))}".strip())


def _lower_with_name(default: Rule, *args: object, kernel: Kernel, **params: object) -> object:
    return modules.name_custom_calls(get_kernel_name(kernel), partial(default, *args, kernel=kernel, **params))


tables.override_rule(kernel_p, "lowering", _lower_with_name)
