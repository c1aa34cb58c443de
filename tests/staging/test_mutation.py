"""An in-place update of an operand is an error if and only if it would be lost."""

import jax
import jax.numpy as jnp
import pytest

import stagedflow as sf


@jax.tree_util.register_pytree_node_class
class Box:
    def __init__(self, items):
        self.items = items

    def tree_flatten(self):
        return (self.items,), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


def make_box():
    return Box({"w": jnp.eye(2), "layers": [{"b": jnp.ones(2)}]})


MUTATIONS = {
    "item": lambda items: items.update(w=items["w"] + 1),
    "nested": lambda items: items["layers"][0].update(b=0.0),
    "new key": lambda items: items.update(v=items["w"] * 2),
    "transposed": lambda items: items.update(w=items["w"].T),
    "inside jit": lambda items: items.update(w=jax.jit(lambda w: w * 2)(items["w"])),
    "swapped": lambda items: items.update(w=jax.jit(lambda a, b: b)(items["w"], jnp.ones((2, 2)))),
}


@pytest.mark.parametrize("mutation", MUTATIONS)
def test_mutation_inside_a_nested_container(mutation):
    def branch(state, return_state=False):
        MUTATIONS[mutation](state.items)
        return state if return_state else 0

    with pytest.raises(TypeError, match=r"changed an operand in place.*\n.*state \(a Box\)"):
        sf.cond(True, branch, branch, make_box())
    returning_branch = lambda state: branch(state, return_state=True)
    jax.tree.map(
        lambda a, b: pytest.approx(a) == b or pytest.fail(mutation),
        sf.cond(True, returning_branch, returning_branch, make_box()),
        returning_branch(make_box()),
    )


FORWARDING_FUNCTIONS = {
    "jit": jax.jit(lambda w: (w, w * 2)),
    "checkpoint": jax.checkpoint(lambda w: (w, w * 2)),
    "vmap": jax.vmap(lambda w: (w, w * 2), 1, 1),
    "scan": lambda w: jax.lax.scan(lambda w, _: (w, w * 2), w, length=2),
    "cond": lambda w: jax.lax.cond(w[0, 0] > 0, lambda w: (w, w), jax.checkpoint(lambda w: (w, -w)), w),
}


@pytest.mark.parametrize("transformation", FORWARDING_FUNCTIONS)
def test_forwarded_array_is_not_an_update(transformation):
    def compute_total(state):
        state.items["w"], other = FORWARDING_FUNCTIONS[transformation](state.items["w"])
        return other.sum()

    staged = sf.stage(compute_total, make_box())
    assert len(staged.out_avals) == 1
    assert staged(make_box()) == compute_total(make_box())


@pytest.mark.skipif(jax.__version_info__ >= (0, 12), reason="Flax NNX does not import")
@pytest.mark.parametrize("transform", ["jit", "remat"])
def test_nnx_transforms_in_a_body(transform):
    from flax import nnx

    apply = lambda layer, x: getattr(nnx, transform)(lambda layer, x: layer(x))(layer, x)
    x, layer = jnp.ones((2, 3)), nnx.Linear(3, 3, rngs=nnx.Rngs(0))
    assert jnp.allclose(sf.cond(True, apply, apply, layer, x), layer(x))
    with pytest.raises(TypeError, match="changed an operand in place"):
        sf.cond(True, apply, apply, nnx.BatchNorm(3, rngs=nnx.Rngs(0)), x)
