"""Detection of tracers that would leak from a function inside a static value, such as an unregistered dataclass."""

import gc
import types

from jax import tree_util
from jax.extend.core import find_top_trace

from stagedflow._compat.avals import Tracer
from stagedflow._compat.runtime import JitFunction
from stagedflow.tree._structure import Node, Static, Structure

MAX_OBJECTS = 1000

_OPAQUE_TYPES = (str, bytes, int, float, type, types.ModuleType, types.CodeType, types.FrameType)


def find_leaking_statics(structure: Structure) -> list[tuple[str, str]]:
    """Return the path and type name of each static value that references a tracer of the current trace."""
    leaking = {id(value) for value in get_static_values(structure.root) if _references_tracer(value)}
    if not leaking:
        return []
    statics = [(path, node.aux) for path, node in structure.walk() if isinstance(node, Node) and node.type is Static]
    return [(tree_util.keystr(path), type(value).__name__) for path, value in statics if id(value) in leaking]


def get_static_values(node: Node | int) -> list[object]:
    if isinstance(node, int):
        return []
    if node.type is Static:
        return [node.aux]
    return [value for child in node.children if type(child) is not int for value in get_static_values(child)]


def _references_tracer(value: object) -> bool:
    queue, visited = [value], {id(value)}
    for item in queue:  # breadth-first: the loop appends to `queue`
        if isinstance(item, Tracer):
            if item._trace is find_top_trace(()):
                return True
        elif len(queue) < MAX_OBJECTS and not isinstance(item, _OPAQUE_TYPES):
            referents = _get_referents(item)
            queue += [referent for referent in referents if id(referent) not in visited]
            visited.update(map(id, referents))
    return False


def _get_referents(value: object) -> list[object]:
    """Return the objects that `value` references, excluding a function's globals and JAX's caches."""
    if type(value) is types.FunctionType:
        return [value.__closure__, value.__defaults__]
    return [vars(value)] if type(value) is JitFunction else gc.get_referents(value)
