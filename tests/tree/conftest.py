import collections
import dataclasses
import random
import types
from typing import Any, NamedTuple

import chex
import flax.struct
import jax
import pytest


class Point(NamedTuple):
    y: Any
    x: Any


class Nothing(NamedTuple):
    pass


@flax.struct.dataclass
class State:
    params: Any
    step: Any
    label: str = flax.struct.field(pytree_node=False, default="state")


@chex.dataclass
class Batch:
    inputs: Any
    weight: Any


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass
class Bag:
    """A node registered without keys."""

    items: list

    def tree_flatten(self):
        return self.items, None

    @classmethod
    def tree_unflatten(cls, _, items):
        return cls(list(items))


def make_random_tree(rng, depth, allow_empty):
    if depth == 0 or (depth < 4 and rng.random() < 0.25):
        if allow_empty and rng.random() < 0.25:
            return rng.choice([None, {}, [], (), Nothing()])
        return rng.randrange(1000)
    make_child = lambda: make_random_tree(rng, depth - 1, allow_empty)
    make_children = lambda: [make_child() for _ in range(rng.randint(1, 3))]
    make_items = lambda keys: zip(rng.sample(keys, 3), make_children(), strict=False)
    return rng.choice(
        [
            lambda: dict(make_items("abcdef")),
            lambda: dict(make_items([3, 20, 100, 7])),
            lambda: collections.OrderedDict(make_items("abcdef")),
            lambda: collections.defaultdict(list, make_items("abcdef")),
            make_children,
            lambda: tuple(make_children()),
            lambda: Point(make_child(), make_child()),
            lambda: State(make_child(), make_child()),
            lambda: Bag(make_children()),
        ]
    )()


@pytest.fixture
def nodes():
    return types.SimpleNamespace(Point=Point, Nothing=Nothing, State=State, Batch=Batch, Bag=Bag)


@pytest.fixture(scope="session")
def full_trees():
    """Random trees with no empty nodes."""
    return [make_random_tree(random.Random(seed), 4, False) for seed in range(100)]


@pytest.fixture(scope="session")
def trees(full_trees):
    return full_trees + [make_random_tree(random.Random(seed), 4, True) for seed in range(100)]


@pytest.fixture
def spy():
    """A node class that records in `built` every child that it is unflattened with."""

    class Spy:
        def __init__(self, value):
            self.value = value

    Spy.built = []

    def unflatten(_, children):
        Spy.built.extend(children)
        return Spy(*children)

    jax.tree_util.register_pytree_with_keys(
        Spy, lambda node: ([(jax.tree_util.GetAttrKey("value"), node.value)], None), unflatten
    )
    return Spy
