import jax
import jax.numpy as jnp
import pytest
from jax import lax

import stagedflow as sf
from examples import collect_tags
from examples.collect_tags import collect, tag


@pytest.mark.parametrize("flow", [lax, sf])
def test_tags_in_nested_control_flow(flow):
    def step(total, x):
        x = flow.cond(x > 1, jax.jit(lambda: tag(x, "large")), lambda: -tag(x, "small"))
        return flow.while_loop(lambda t: t < x, lambda t: tag(t + 2, "raised"), total), None

    total, tags = jax.jit(collect(lambda xs: flow.scan(step, 0, xs)[0]))(jnp.array([1, 3, 2]))
    assert total == 4
    assert jax.tree.map(lambda x: x.tolist(), tags) == {"small": [1, 0, 0], "large": [0, 3, 2], "raised": [0, 4, 0]}


def test_duplicate_tag_name_is_rejected():
    with pytest.raises(ValueError, match="used twice"):
        collect(lambda x: tag(tag(x, "x"), "x"))(1)


def test_main(capsys):
    collect_tags.main()
    out = capsys.readouterr().out
    assert "'halved': [3, 0, 5, 0, 8]" in out
    assert "'tripled': [0, 10, 0, 16, 0]" in out
