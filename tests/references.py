"""Reference implementations of the operations in plain Python."""

import jax
import jax.numpy as jnp


def stack_trees(trees):
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def cond(pred, true_fun, false_fun, *operands):
    return true_fun(*operands) if pred else false_fun(*operands)


def switch(index, branches, *operands):
    return branches[min(max(int(index), 0), len(branches) - 1)](*operands)


def scan(f, init, xs=None, length=None, reverse=False, unroll=1):
    steps = range(len(jax.tree.leaves(xs)[0]) if length is None else length)
    carry, ys = init, {}
    for i in reversed(steps) if reverse else steps:
        carry, ys[i] = f(carry, jax.tree.map(lambda x: x[i], xs))
    return carry, stack_trees([ys[i] for i in steps])


def while_loop(cond_fun, body_fun, val):
    while cond_fun(val):
        val = body_fun(val)
    return val


def fori_loop(lower, upper, body_fun, val, step=1):
    for i in range(lower, upper, step):
        val = body_fun(i, val)
    return val


def map(f, xs):
    return scan(lambda _, x: (None, f(x)), None, xs)[1]


def associative_scan(fn, elems):
    rows = [jax.tree.map(lambda x: x[0], elems)]
    for i in range(1, len(jax.tree.leaves(elems)[0])):
        rows.append(fn(rows[-1], jax.tree.map(lambda x: x[i], elems)))
    return stack_trees(rows)
