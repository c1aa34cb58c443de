"""Eager calls share an executable when their programs differ only in constants."""

import concurrent.futures
import gc

import jax
import jax.numpy as jnp
import numpy as np

import stagedflow as sf
from stagedflow.testing import TestCase

X = np.arange(3, dtype=np.float32)


class ExecutablesTest(TestCase):
    def assertCompilesOnce(self, run, expected, values):
        run(values[0])
        with self.assertCompiles(0):
            results = [run(value) for value in values]
        self.assertTreesClose(results, [expected(value) for value in values], check_dtypes=False)

    def test_new_lambdas_and_scalars(self):
        def run(k):
            return sf.scan(lambda c, x: (c * k + x, None), 1.0, X)[0]

        self.assertCompilesOnce(run, lambda k: k**3 + k + 2, [0.5, 2.0, 3.0])

    def test_the_gradient_of_a_while_loop(self):
        def run(k):
            def multiply_until_7(x):
                return sf.while_loop(lambda v: v < 7, lambda v: v * x * k, 1.0)

            return jax.grad(multiply_until_7)(2.0)

        self.assertCompilesOnce(run, lambda k: 12 * k**3, [1.0, 1.1, 1.2])

    def test_new_closed_over_arrays(self):
        def run(w):
            return sf.cond(True, lambda x: x * w, lambda x: x, X)

        for array in (np.array, jnp.array):
            self.assertCompilesOnce(run, lambda w: X * w, [array(X + i) for i in range(3)])

    def test_bodies_that_call_jitted_functions(self):
        def run(k):
            return sf.fori_loop(0, 2, lambda _, x: jnp.where(x > 0, jax.nn.relu(x) * k, x), X)

        self.assertCompilesOnce(run, lambda k: X * k * k, [0.5, 2.0, 3.0])

    def test_new_jitted_bodies_that_capture_new_arrays(self):
        def run(w):
            @jax.jit
            def body(_, x):
                apply_layer = jax.jit(lambda x: jax.nn.relu(x) * w[0] + 1)
                return apply_layer(x) * 2 - w[1]

            return sf.fori_loop(0, 1, body, X)

        weights = [(jnp.array(X + i), X * i) for i in range(3)]
        self.assertCompilesOnce(run, lambda w: (X * w[0] + 1) * 2 - w[1], weights)

    def test_an_object_that_calls_back_into_itself(self):
        class Logger:
            def log(self, _):
                self.calls += 1

            def __call__(self, _, x):
                jax.debug.callback(self.log, x)
                return x + 1

        logger = Logger()
        logger.calls = 0
        gc.collect()
        self.assertCompilesOnce(lambda k: sf.fori_loop(0, 1, logger, k), lambda k: k + 1, [1, 2])
        jax.effects_barrier()
        self.assertEqual(logger.calls, 3)

    def test_new_bounds(self):
        def run(n):
            return sf.while_loop(lambda i: i < n, lambda i: i + 2, 0)

        self.assertCompilesOnce(run, lambda n: n + n % 2, [3, 8, 0])

    def test_a_dict_in_another_order(self):
        def run(state):
            return sf.fori_loop(0, 2, lambda _, s: {key: s[key] * 2 for key in s}, state)

        self.assertCompilesOnce(run, lambda s: {key: s[key] * 4 for key in s}, [{"a": X, 7: 1}, {7: 1, "a": X}])

    def test_sign_of_a_zero_is_kept(self):
        for zero in (0.0, -0.0):
            for f in (lambda x: 1 / (x * zero), jax.jit(lambda x: 1 / (x * zero))):
                self.assertEqual(sf.cond(True, f, f, 1.0), np.copysign(np.inf, zero))

    def test_exponents_and_divisors_may_change(self):
        for k in (2, 3, 4):
            self.assertEqual(sf.fori_loop(0, 1, lambda _, x: x**k + 24 // (x * k), 2), 2**k + 12 // k)

    def test_callbacks_are_not_shared(self):
        logs = [], []
        for log in logs:
            sf.fori_loop(0, 2, lambda i, _: jax.debug.callback(lambda i, log=log: log.append(int(i)), i), None)
        jax.effects_barrier()
        self.assertEqual(list(map(sorted, logs)), [[0, 1], [0, 1]])

    def test_callbacks_that_differ_in_a_cell_are_not_shared(self):
        def make_adder(k):
            return lambda _, x: jax.pure_callback(lambda x: np.float32(x + k), x, x)

        self.assertEqual([sf.fori_loop(0, 1, make_adder(k), np.float32(0)) for k in (1, 2, 3)], [1, 2, 3])

    def test_custom_derivatives_are_not_shared(self):
        def make_loop(slope):
            f = jax.custom_vjp(lambda x: x)
            f.defvjp(lambda x: (x, None), lambda _, g: (g * slope,))
            return lambda x: sf.fori_loop(0, 2, lambda _, x: f(x), x)

        self.assertEqual([jax.grad(make_loop(slope))(1.0) for slope in (2.0, 3.0)], [4, 9])

    def test_concurrent_calls(self):
        def run_worker(thread_index):
            scales = [thread_index + i / 32 for i in range(32)]
            return [float(sf.cond(k > 4, lambda x: x * k, lambda x: x - k, 2.0)) for k in scales]

        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            results = [result for results in pool.map(run_worker, range(8)) for result in results]
        self.assertEqual(results, [2 * k if k > 4 else 2 - k for k in np.arange(256) / 32])
