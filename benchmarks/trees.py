"""The flat-dict and serialize functions against Orbax's. Run with `python -m benchmarks.trees`."""

import timeit
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from orbax.checkpoint import tree as orbax

from stagedflow import tree

SIZES = (10, 1_000, 10_000)
ROUNDS = 7
LEAVES_PER_ROUND = 20_000


class Norm(NamedTuple):
    scale: np.ndarray
    offset: np.ndarray


def make_parameters(num_leaves: int) -> object:
    """Parameters like a transformer's: blocks of ten leaves in dicts, lists and namedtuples."""
    x = np.zeros(2, np.float32)
    make_block = lambda: {
        "attention": {name: x for name in ("query", "key", "value", "out")},
        "mlp": [{"kernel": x, "bias": x} for _ in range(2)],
        "norm": Norm(x, x),
    }
    return {"params": {f"block_{i}": make_block() for i in range(num_leaves // 10)}}


def make_cases(params: object) -> dict[str, tuple[Callable[..., object], Callable[..., object], tuple[object, ...]]]:
    flat, dotted, serialized = tree.to_flat_dict(params), tree.to_flat_dict(params, "."), tree.serialize(params)
    return {
        "to_flat_dict": (tree.to_flat_dict, orbax.to_flat_dict, (params,)),
        "to_flat_dict, sep": (tree.to_flat_dict, orbax.to_flat_dict, (params, ".")),
        "from_flat_dict, target": (tree.from_flat_dict, orbax.from_flat_dict, (flat, params)),
        "from_flat_dict, target, sep": (tree.from_flat_dict, orbax.from_flat_dict, (dotted, params, ".")),
        "from_flat_dict": (tree.from_flat_dict, orbax.from_flat_dict, (flat,)),
        "from_flat_dict, sep": (tree.from_flat_dict, orbax.from_flat_dict, (dotted, None, ".")),
        "serialize": (tree.serialize, orbax.serialize_tree, (params,)),
        "deserialize": (tree.deserialize, orbax.deserialize_tree, (serialized, params)),
    }


def main() -> None:
    print(f"{'function':<28}{'leaves':>8}{'ours ns/leaf':>14}{'Orbax ns/leaf':>15}{'Orbax/ours':>12}")
    for size in SIZES:
        call_count = LEAVES_PER_ROUND // size
        for name, (our_function, orbax_function, args) in make_cases(make_parameters(size)).items():
            assert tree.diff(orbax_function(*args), our_function(*args)) == []
            # Alternate, so that noise affects both equally.
            rounds = [
                [timeit.timeit(lambda: f(*args), number=call_count) for f in (our_function, orbax_function)]
                for _ in range(ROUNDS)
            ]
            our_ns, orbax_ns = (1e9 * min(times) / call_count / size for times in zip(*rounds, strict=True))
            print(f"{name:<28}{size:>8}{our_ns:>14.0f}{orbax_ns:>15.0f}{orbax_ns / our_ns:>11.1f}x")


if __name__ == "__main__":
    main()
