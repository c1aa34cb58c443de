"""Pytree utilities that keep the order of dict keys."""

from stagedflow.tree._diff import assert_match, diff
from stagedflow.tree._flat_dict import from_flat_dict, is_flat_dict, to_flat_dict
from stagedflow.tree._from_paths import from_paths
from stagedflow.tree._inspect import flatten_one_level, is_empty_node, is_empty_or_leaf, is_leaf_node
from stagedflow.tree._map import leaves, leaves_with_path, map, map_with_path
from stagedflow.tree._match import Difference
from stagedflow.tree._paths import param_names, select, to_key_path, to_name, to_tuple_path
from stagedflow.tree._prefix import broadcast_prefix
from stagedflow.tree._serialize import deserialize, serialize
from stagedflow.tree._stack import stack, unstack
from stagedflow.tree._structure import Structure, flatten, unflatten

__all__ = [
    "Difference",
    "Structure",
    "assert_match",
    "broadcast_prefix",
    "deserialize",
    "diff",
    "flatten",
    "flatten_one_level",
    "from_flat_dict",
    "from_paths",
    "is_empty_node",
    "is_empty_or_leaf",
    "is_flat_dict",
    "is_leaf_node",
    "leaves",
    "leaves_with_path",
    "map",
    "map_with_path",
    "param_names",
    "select",
    "serialize",
    "stack",
    "to_flat_dict",
    "to_key_path",
    "to_name",
    "to_tuple_path",
    "unflatten",
    "unstack",
]
