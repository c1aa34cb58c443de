"""Bytecode analysis: the globals and closure cells that a code object reads, and the attributes it loads from them."""

import dis
import functools
import re
import types
from typing import NamedTuple

AttributePath = tuple[str, ...]  # ('jnp', 'linalg', 'inv')

_GLOBAL_OPCODES = frozenset({"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS", "STORE_GLOBAL", "DELETE_GLOBAL"})
_CELL_OPCODES = frozenset({"LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"})
_ATTRIBUTE_OPCODES = frozenset({"LOAD_ATTR", "LOAD_METHOD"})
# Other special attributes, such as `__globals__`, can expose state that the fingerprint omits.
_UNSAFE_SPECIAL_ATTRIBUTE = re.compile(
    r"__(?!(class|name|qualname|call|new|(post_)?init|init_subclass|[gs]et(attr|item))__)\w+__"
)
# These NumPy attributes expose a file, the base of a view or a memory address.
_UNSAFE_ARRAY_ATTRIBUTES = frozenset({"tofile", "dump", "base", "ctypes"})


class ReadSet(NamedTuple):
    globals: tuple[AttributePath, ...]
    cells: tuple[AttributePath, ...]
    # Whether the code names an attribute that is unsafe on a NumPy array.
    has_unsafe_array_attribute: bool


@functools.lru_cache(maxsize=4096)
def find_reads(code: types.CodeType) -> ReadSet | None:
    """Return the names that `code` and its nested functions read, or None if they import or use a special attribute."""
    global_paths: list[AttributePath] = []
    cell_paths: list[AttributePath] = []
    open_paths: list[AttributePath] | None = None
    has_unsafe_attribute = False
    for instruction in dis.get_instructions(code):
        opname, name = instruction.opname, instruction.argval
        if opname == "IMPORT_NAME":
            return None
        if opname in _ATTRIBUTE_OPCODES or (opname == "LOAD_CONST" and type(name) is str):  # for `getattr`
            if _UNSAFE_SPECIAL_ATTRIBUTE.fullmatch(name):
                return None
            has_unsafe_attribute |= name in _UNSAFE_ARRAY_ATTRIBUTES
        if instruction.is_jump_target:
            open_paths = None
        if opname in _GLOBAL_OPCODES or opname in _CELL_OPCODES:
            open_paths = global_paths if opname in _GLOBAL_OPCODES else cell_paths
            open_paths.append((name,))
        elif opname in _ATTRIBUTE_OPCODES and open_paths is not None:
            open_paths[-1] += (name,)
        elif opname != "EXTENDED_ARG":
            open_paths = None
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            if (inner := find_reads(constant)) is None:
                return None
            global_paths += inner.globals
            cell_paths += inner.cells
            has_unsafe_attribute |= inner.has_unsafe_array_attribute
    return ReadSet(tuple(dict.fromkeys(global_paths)), tuple(dict.fromkeys(cell_paths)), has_unsafe_attribute)
