import jax
import jax.numpy as jnp
import numpy as np
import pytest

from examples import custom_cond
from examples.custom_cond import lazy_cond
from stagedflow import extend, testing

pytestmark = pytest.mark.any_jax

X = np.array([0.3, -0.7], np.float32)


class LazyCondTest(testing.ConformanceTest):
    operation = staticmethod(lazy_cond)

    def reference(self, pred, if_true, if_false, x):
        return if_true(x) if pred else if_false(x)

    def samples(self):
        return [(np.array(pred), jnp.sin, jnp.square, X) for pred in (True, False)]


@pytest.mark.parametrize("preds", [[False, False], [False, True], [True, True]])
def test_vmap_still_branches(preds):
    f = jax.vmap(lambda pred, x: lazy_cond(pred, jnp.sin, jnp.square, x))
    np.testing.assert_allclose(f(np.array(preds), X), np.where(preds, np.sin(X), X * X), rtol=1e-5)
    views = [extend.view(eqn) for eqn in extend.walk(jax.make_jaxpr(f)(np.array(preds), X))]
    assert len(next(filter(None, views)).branches) == 3


def test_errors_use_the_authors_names():
    with pytest.raises(TypeError, match=r"(?s)lazy_cond: .*if_false.*if_true.*result\['a'\]"):
        lazy_cond(True, lambda x: {"a": x}, lambda x: {"a": x[0]}, X)
    with pytest.raises(TypeError, match="lazy_cond: pred must be a boolean scalar"):
        lazy_cond(X, jnp.sin, jnp.cos, X)


def test_main(capsys):
    custom_cond.main()
    assert capsys.readouterr().out == "[0.5, 1.0, -1.0], of which 2 were clipped\n[2. 0. 3.]\n"
