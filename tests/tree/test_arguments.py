"""The error for an invalid argument names the parameter."""

import pytest

import stagedflow as sf
from stagedflow import tree

TREE = {"a": 1}


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("f", lambda: tree.map(TREE, abs)),
        ("is_leaf", lambda: tree.leaves(TREE, list())),
        ("is_leaf", lambda: tree.to_flat_dict(TREE, is_leaf=True)),
        ("is_leaf", lambda: tree.broadcast_prefix(0, TREE, True)),
        ("axis", lambda: tree.stack([TREE], axis=None)),
        ("sep", lambda: tree.to_name(("a",), sep=None)),
        ("structure", lambda: tree.unflatten(*tree.flatten(TREE))),
        (r"pairs\[0\]", lambda: tree.from_paths(TREE)),
        ("stage_branches: fs", lambda: sf.stage_branches(abs, 1)),
    ],
)
def test_the_error_names_the_argument(name, call):
    with pytest.raises(TypeError, match=f"^{name} must be"):
        call()
