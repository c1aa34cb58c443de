"""Samplers and state-space models, in other libraries.

The samplers do not adapt their step sizes, because adaptation turns rounding into different draws.
"""

import jax
import jax.numpy as jnp

from benchmarks.programs import draw_integers, draw_normal, draw_uniform, index_by_name, make_keys, optimize_unless_lax


def blackjax_chains(flow):
    import blackjax

    funnel = lambda x: -0.5 * (x[0] / 1.5) ** 2 - 0.5 * jnp.sum(x[1:] ** 2 * jnp.exp(-x[0]) + x[0])
    nuts = blackjax.nuts(funnel, 0.1, jnp.ones(10))

    def run_chain(key):
        step = lambda state, key: (nuts.step(key, state)[0], state.position)
        return jax.lax.scan(step, nuts.init(jnp.zeros(10)), jax.random.split(key, 20))[1]

    return jax.vmap(optimize_unless_lax(flow, run_chain)), (make_keys(128),)


def blackjax_hmc(flow):
    """One chain for a Bayesian logistic regression."""
    import blackjax

    def sample(key, X, y):
        compute_log_density = lambda w: jnp.sum(jax.nn.log_sigmoid(y * (X @ w))) - w @ w / 2
        hmc = blackjax.hmc(compute_log_density, 0.02, jnp.ones(3), 10)

        def step(state, key):
            state, _ = hmc.step(key, state)
            return state, state.position

        return jax.lax.scan(step, hmc.init(jnp.zeros(3)), jax.random.split(key, 500))[1]

    return optimize_unless_lax(flow, sample), (jax.random.key(0), draw_normal(0, 100, 3), jnp.sign(draw_normal(1, 100)))


def numpyro_chains(flow):
    """Vectorized NUTS chains for a hierarchical model of eight schools."""
    import numpyro
    from numpyro import distributions, infer

    def model(effects, errors):
        mean = numpyro.sample("mean", distributions.Normal(0, 5))
        scale = numpyro.sample("spread", distributions.HalfCauchy(5))
        with numpyro.plate("schools", len(effects)):
            offset = numpyro.sample("offset", distributions.Normal())
            numpyro.sample("effect", distributions.Normal(mean + scale * offset, errors), obs=effects)

    def sample(key, effects, errors):
        nuts = infer.NUTS(model, step_size=0.2, adapt_step_size=False, adapt_mass_matrix=False)
        options = dict(num_chains=16, chain_method="vectorized", progress_bar=False)
        mcmc = infer.MCMC(nuts, num_warmup=10, num_samples=30, **options)
        mcmc.run(key, effects, errors)
        return mcmc.get_samples()["mean"]

    return optimize_unless_lax(flow, sample), (
        jax.random.key(0),
        8 + draw_normal(0, 8, scale=10),
        draw_uniform(1, 8, low=9, high=18),
    )


def numpyro_smoothing(flow):
    import numpyro
    from numpyro import distributions, infer
    from numpyro.contrib.control_flow import scan

    def model(ys):
        rate, noise = (
            numpyro.sample("rate", distributions.Beta(2, 2)),
            numpyro.sample("noise", distributions.HalfNormal(1)),
        )

        def step(level, y):
            numpyro.sample("y", distributions.Normal(level, noise), obs=y)
            return rate * y + (1 - rate) * level, None

        scan(step, 0.0, ys)

    def fit(key, ys):
        svi = infer.SVI(model, infer.autoguide.AutoNormal(model), numpyro.optim.Adam(0.02), infer.Trace_ELBO())
        return svi.run(key, 100, ys, progress_bar=False).params["rate_auto_loc"]

    return jax.vmap(optimize_unless_lax(flow, fit)), (make_keys(32), jnp.cumsum(draw_uniform(0, 32, 300) - 0.5, 1))


def numpyro_state_space(flow, steps=1000):
    import numpyro
    from numpyro import distributions
    from numpyro.contrib.control_flow import scan
    from numpyro.infer.util import log_density

    def model(ys):
        A = numpyro.sample("A", distributions.Normal().expand([3, 3]))

        def step(previous, y):
            covariance = 0.1 * A @ A.T + (1 + previous @ previous) * jnp.eye(3)
            return numpyro.sample("y", distributions.MultivariateNormal(A @ previous, covariance), obs=y), None

        scan(step, jnp.zeros(3), ys)

    compute_log_density = lambda A, ys: log_density(model, (ys,), {}, {"A": A})[0]
    return jax.grad(optimize_unless_lax(flow, compute_log_density)), (
        draw_normal(0, 3, 3, scale=0.3),
        draw_normal(1, steps, 3),
    )


def build_state_space_model(state_size, output_size):
    from dynamax.linear_gaussian_ssm import LinearGaussianSSM

    model = LinearGaussianSSM(state_size, output_size)
    return model.marginal_log_prob, (
        model.initialize(jax.random.key(0))[0],
        jnp.cumsum(draw_uniform(0, 1000, output_size) - 0.5, 0) / 10,
    )


def dynamax_small_gradient(flow):
    f, args = build_state_space_model(4, 2)
    return lambda *xs: jax.grad(optimize_unless_lax(flow, f))(*xs).dynamics.weights, args


def dynamax_12_states(flow):
    f, args = build_state_space_model(12, 10)
    return optimize_unless_lax(flow, f), args


def dynamax_em(flow):
    """A hidden Markov model of a casino with a loaded die, fitted by expectation maximization."""
    from dynamax.hidden_markov_model import CategoricalHMM

    model = CategoricalHMM(2, 1, 6)
    start, properties = model.initialize(jax.random.key(0))

    def fit(start, rolls):
        fitted, evidence = model.fit_em(start, properties, rolls, num_iters=10, verbose=False)
        return fitted.emissions.probs, evidence

    return optimize_unless_lax(flow, fit), (start, draw_integers(0, 6, 5, 1000, 1, p=[0.14] * 5 + [0.3]))


def gamma_draws(flow):
    return optimize_unless_lax(flow, jax.random.gamma), (jax.random.key(0), jnp.linspace(0.2, 5, 20_000))


PROGRAMS = index_by_name(
    blackjax_chains,
    blackjax_hmc,
    numpyro_chains,
    numpyro_smoothing,
    numpyro_state_space,
    dynamax_small_gradient,
    dynamax_12_states,
    dynamax_em,
    gamma_draws,
)
