"""Three implementations of control flow and effects: stagedflow, lax and Python."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback

import stagedflow as sf
from tests import references

_INTEGER = jax.ShapeDtypeStruct((), np.int32)
REF_SIZE = 4


def is_concrete(x):
    """Return whether `x` is concrete with a NumPy dtype. NumPy is much faster than compiling an operation."""
    return not isinstance(x, jax.core.Tracer) and isinstance(getattr(x, "dtype", np.dtype(int)), np.dtype)


def unstack(tree, length):
    leaves, structure = jax.tree.flatten(tree)
    columns = [np.asarray(leaf) if is_concrete(leaf) else jnp.unstack(leaf) for leaf in leaves]
    return [structure.unflatten([column[i] for column in columns]) for i in range(length)]


def _make_zero_rows(output_template, length):
    zeros = lambda x: (np if is_concrete(x) else jnp).zeros_like(x, shape=(length, *x.shape))
    return jax.tree.map(zeros, output_template)


_stack = jax.jit(jnp.stack)


def stack(rows, output_template):
    stack_leaf = lambda *xs: np.stack(xs) if all(map(is_concrete, xs)) else _stack(xs)
    return jax.tree.map(stack_leaf, *rows) if rows else _make_zero_rows(output_template, 0)


class StagedFlow:
    """The stagedflow implementation. `events` lists the callbacks that have run."""

    is_python, has_guards = False, True
    module = sf

    def __init__(self, ordered):
        self.events, self.ordered = [], ordered
        self.element_index = self.ref = None

    def __getattr__(self, name):
        return getattr(self.module, name)

    def scan(self, f, init, xs, length, output_template, **options):
        """`output_template` has the type of one `y`."""
        return sf.scan(f, init, xs, length, **options)

    def while_loop(self, cond_fun, step, init, step_limit, **options):
        return sf.while_loop(cond_fun, step, init, **options)

    def fori_loop(self, lower, upper, f, init, step_limit, **options):
        return sf.fori_loop(lower, upper, f, init, **options)

    def scan_while(self, cond_fun, f, init, xs, length, output_template, **options):
        return sf.scan_while(cond_fun, f, init, xs, length, **options)

    def map(self, f, xs, output_template=None, **options):
        return sf.map(f, xs, **options)

    def custom_root(self, *args, compute_reference):
        return self.module.custom_root(*args)

    def custom_linear_solve(self, *args, compute_reference, **options):
        return self.module.custom_linear_solve(*args, **options)

    def call(self, kind, f, *args):
        return {"jit": jax.jit, "checkpoint": jax.checkpoint}[kind](f)(*args)

    def _record_event(self, kind, element_index, i):
        self.events.append((kind, int(element_index), int(i)))
        return np.int32(int(i) % 3)

    def call_debug_callback(self, i):
        jax.debug.callback(
            lambda *args: self._record_event("debug", *args) and None, self.element_index, i, ordered=self.ordered
        )
        return i

    def call_io_callback(self, i):
        return io_callback(
            lambda *args: self._record_event("io", *args), _INTEGER, self.element_index, i, ordered=self.ordered
        )

    def call_io_callback_for_effect(self, i):
        self.call_io_callback(i)
        return i

    def _run_pure_callback(self, is_active, i):
        if not is_active:
            self.events.append(("pure", -1, int(i)))
        return np.int32(int(i) % 5)

    def call_pure_callback(self, guard, i):
        return jax.pure_callback(self._run_pure_callback, _INTEGER, guard > 0, i, vmap_method="sequential")

    def create_ref(self, contents):
        self.ref = jax.new_ref(contents)

    def add_to_ref(self, i, s):
        self.ref[i % REF_SIZE] += s
        return i

    def read_ref(self, i):
        return jnp.tanh(self.ref[i % REF_SIZE].real)

    def get_ref_contents(self):
        return self.ref[...]


class LaxFlow(StagedFlow):
    """Emulates or ignores stagedflow's options. lax's vmap runs inactive batch elements, so guards are optional."""

    module = lax

    def __init__(self, ordered, has_guards):
        super().__init__(ordered)
        self.has_guards = has_guards

    def _scan(self, f, init, xs, length, output_template, reverse, unroll):
        return lax.scan(f, init, xs, length, reverse, unroll)

    def scan(self, f, init, xs, length, output_template, reverse=False, unroll=1, in_axes=0, out_axes=0, **_):
        move_axes = lambda tree, a, b: jax.tree.map(lambda x: jnp.moveaxis(x, a, b), tree) if a != b else tree
        carry, ys = self._scan(f, init, move_axes(xs, in_axes, 0), length, output_template, reverse, unroll)
        return carry, move_axes(ys, 0, out_axes)

    def map(self, f, xs, output_template=None, batch_size=None, **_):
        return lax.map(f, xs, batch_size=None if self.has_guards else batch_size)

    def map_items(self, f, items):
        return [f(item) for item in items]

    def _while(self, cond_fun, step, init, step_limit):
        return self.module.while_loop(cond_fun, step, init)

    def while_loop(self, cond_fun, step, init, step_limit, max_steps=None, **_):
        if max_steps is None:
            return self._while(cond_fun, step, init, step_limit)
        counted_step = lambda c: (c[0] + 1, step(c[1]))
        return self._while(lambda c: cond_fun(c[1]) & (c[0] < max_steps), counted_step, (0, init), step_limit)[1]

    def fori_loop(self, lower, upper, f, init, step_limit, step=1, unroll=None, **_):
        count = -((lower - upper) // step)
        if isinstance(count, int):
            return lax.fori_loop(0, count, lambda i, c: f(lower + i * step, c), init, unroll=unroll)
        counted_step = lambda c: (c[0] + 1, f(lower + c[0] * step, c[1]))
        return self._while(lambda c: c[0] < count, counted_step, (np.int32(0), init), step_limit)[1]

    def scan_while(self, cond_fun, f, init, xs, length, output_template, **_):
        def step(state):
            i, carry, ys = state
            carry, y = f(carry, jax.tree.map(lambda x: jnp.asarray(x)[i], xs))
            return i + 1, carry, jax.tree.map(lambda rows, row: rows.at[i].set(row), ys, y)

        state = np.int32(0), init, jax.tree.map(jnp.asarray, _make_zero_rows(output_template, length))
        if length:
            state = self._while(lambda state: (state[0] < length) & cond_fun(state[1]), step, state, length)
        return state[1], state[2], state[0]


class BoundedLaxFlow(LaxFlow):
    """lax has no gradient of a while loop, so this uses a scan that skips the steps past the end."""

    def _while(self, cond_fun, step, init, step_limit):
        return lax.fori_loop(0, step_limit, lambda _, c: lax.cond(cond_fun(c), step, lambda c: c, c), init)


class PythonFlow(LaxFlow):
    is_python = True
    module = references

    def __init__(self):
        super().__init__(ordered=True, has_guards=False)

    def _scan(self, f, carry, xs, length, output_template, reverse, unroll):
        rows, ys = unstack(xs, length), [None] * length
        for i in reversed(range(length)) if reverse else range(length):
            carry, ys[i] = f(carry, rows[i])
        return carry, stack(ys, output_template)

    def map(self, f, xs, output_template=None, **_):
        return stack([f(x) for x in unstack(xs, len(jax.tree.leaves(xs)[0]))], output_template)

    def fori_loop(self, lower, upper, f, init, step_limit, step=1, **_):
        return references.fori_loop(int(lower), int(upper), f, init, int(step))

    def scan_while(self, cond_fun, f, carry, xs, length, output_template, **_):
        ys = []
        for x in unstack(xs, length):
            if not cond_fun(carry):
                break
            carry, y = f(carry, x)
            ys.append(y)
        padding = unstack(_make_zero_rows(output_template, 1), 1) * (length - len(ys))
        return carry, stack(ys + padding, output_template), np.int32(len(ys))

    def associative_scan(self, f, elems, reverse=False, axis=0):
        order = slice(None, None, -1 if reverse else 1)
        prefixes = references.associative_scan(f, jax.tree.map(lambda x: jnp.swapaxes(x, 0, axis)[order], elems))
        return jax.tree.map(lambda x: jnp.swapaxes(x[order], 0, axis), prefixes)

    def custom_root(self, *args, compute_reference, **_):
        return compute_reference()

    custom_linear_solve = custom_root

    def call(self, kind, f, *args):
        return f(*args)

    def call_io_callback(self, i):
        return self._record_event("io", self.element_index, i)

    def call_debug_callback(self, i):
        self._record_event("debug", self.element_index, i)
        return i

    def call_pure_callback(self, guard, i):
        return self._run_pure_callback(True, i)

    def create_ref(self, contents):
        self.ref = jnp.asarray(contents)

    def add_to_ref(self, i, s):
        self.ref = self.ref.at[int(i) % REF_SIZE].add(s)
        return i
