"""Jobs in the style of other libraries' tutorials, with default settings. They need the `tutorials` extra."""

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.programs import draw_normal, draw_uniform, index_by_name, optimize_unless_lax


def optimistix_ode_fit(flow):
    """Levenberg-Marquardt fit of 4 Lotka-Volterra rates to 3 trajectories of 20 observations each."""
    import diffrax
    import optimistix
    from scipy.integrate import odeint

    times = np.linspace(0, 30, 20)
    initial_states = np.array([[9.0, 9.0], [10.0, 10.0], [11.0, 11.0]])

    def compute_derivative(time, state, rates):
        prey, predators = state
        return jnp.stack([prey * (rates[0] - rates[1] * predators), predators * (rates[3] * prey - rates[2])])

    def compute_residuals(rates, observations):
        def solve_ode(initial_state):
            return diffrax.diffeqsolve(
                diffrax.ODETerm(compute_derivative),
                diffrax.Tsit5(),
                0.0,
                30.0,
                0.1,
                initial_state,
                rates,
                saveat=diffrax.SaveAt(ts=jnp.float32(times)),
                adjoint=diffrax.ForwardMode(),
            ).ys

        return jax.vmap(solve_ode)(jnp.float32(initial_states)) - observations

    def fit_rates(initial_rates, observations):
        solver = optimistix.LevenbergMarquardt(rtol=1e-4, atol=1e-4)
        return optimistix.least_squares(compute_residuals, solver, initial_rates, observations).value

    def compute_true_derivative(state, time):
        return state * [0.1 - 0.02 * state[1], 0.02 * state[0] - 0.4]

    observations = np.stack([odeint(compute_true_derivative, state, times) for state in initial_states])
    return optimize_unless_lax(flow, fit_rates), (jnp.zeros(4), jnp.float32(observations))


def lineax_poisson_cg(flow):
    """Matrix-free conjugate gradient solve of a Poisson equation on a 128 x 128 grid with Dirichlet boundaries."""
    import lineax

    def apply_negative_laplacian(field):
        padded = jnp.pad(field, 1)
        return 4 * field - padded[2:, 1:-1] - padded[:-2, 1:-1] - padded[1:-1, 2:] - padded[1:-1, :-2]

    def solve_poisson(source):
        structure = jax.ShapeDtypeStruct(source.shape, source.dtype)
        operator = lineax.FunctionLinearOperator(apply_negative_laplacian, structure, lineax.positive_semidefinite_tag)
        return lineax.linear_solve(operator, source, lineax.CG(rtol=1e-3, atol=1e-3)).value

    return optimize_unless_lax(flow, solve_poisson), (draw_normal(0, 128, 128),)


def optax_lbfgs_logistic(flow):
    """L-BFGS with the default zoom line search on L2-regularized logistic regression: 2000 rows, 100 features."""
    import optax

    solver = optax.lbfgs()

    def fit_weights(features, labels):
        def compute_loss(weights):
            return optax.sigmoid_binary_cross_entropy(features @ weights, labels).mean() + 1e-3 * weights @ weights

        compute_value_and_gradient = optax.value_and_grad_from_state(compute_loss)

        def update_weights(carry):
            weights, state = carry
            loss, gradient = compute_value_and_gradient(weights, state=state)
            updates, state = solver.update(gradient, state, weights, value=loss, grad=gradient, value_fn=compute_loss)
            return optax.apply_updates(weights, updates), state

        def is_running(carry):
            step_count, gradient = optax.tree.get(carry[1], "count"), optax.tree.get(carry[1], "grad")
            return (step_count == 0) | ((step_count < 100) & (jnp.linalg.norm(gradient) >= 1e-3))

        weights = jnp.zeros(features.shape[1])
        weights, _ = jax.lax.while_loop(is_running, update_weights, (weights, solver.init(weights)))
        return compute_loss(weights)

    features = draw_normal(0, 2000, 100) * jnp.logspace(-1, 1, 100)
    labels = jnp.float32(draw_uniform(1, 2000) < jax.nn.sigmoid(features @ draw_normal(2, 100) / 10))
    return optimize_unless_lax(flow, fit_weights), (features, labels)


def optax_linear_assignment(flow):
    """Minimum-cost matching of two sets of 200 points in the plane with the Hungarian algorithm."""
    import optax

    def match_points(sources, targets):
        costs = jnp.linalg.norm(sources[:, None] - targets[None], axis=-1)
        row_indices, column_indices = optax.assignment.hungarian_algorithm(costs)
        return costs[row_indices, column_indices].sum()

    return optimize_unless_lax(flow, match_points), (draw_normal(0, 200, 2), draw_normal(1, 200, 2) + 0.5)


def tfp_hierarchical_hmc(flow):
    """HMC on a non-centered eight-schools model; returns posterior means and the acceptance rate."""
    from tensorflow_probability.substrates import jax as tfp

    distributions = tfp.distributions
    standard_errors = 9 + 9 * draw_uniform(0, 8)

    def create_likelihood(offsets, log_scale, mean):
        return distributions.Independent(distributions.Normal(mean + jnp.exp(log_scale) * offsets, standard_errors), 1)

    model = distributions.JointDistributionSequential(
        [
            distributions.Normal(0.0, 10.0),
            distributions.Normal(5.0, 1.0),
            distributions.Independent(distributions.Normal(jnp.zeros(8), 1.0), 1),
            create_likelihood,
        ]
    )

    def sample_posterior(key, effects):
        kernel = tfp.mcmc.HamiltonianMonteCarlo(
            lambda *state: model.log_prob((*state, effects)), step_size=0.4, num_leapfrog_steps=3
        )
        (means, log_scales, _), is_accepted = tfp.mcmc.sample_chain(
            num_results=5000,
            num_burnin_steps=3000,
            current_state=[jnp.zeros(()), jnp.zeros(()), jnp.ones(8)],
            kernel=kernel,
            trace_fn=lambda _, results: results.is_accepted,
            seed=key,
        )
        return means.mean(), log_scales.mean(), is_accepted.mean()

    return optimize_unless_lax(flow, sample_posterior), (jax.random.PRNGKey(0), 8 + standard_errors * draw_normal(1, 8))


def ott_sinkhorn_gradient_flow(flow):
    """Gradient descent on the entropic transport cost between point clouds of 25 and 50 points."""
    from ott.geometry import pointcloud
    from ott.solvers import linear

    def run_gradient_flow(sources, targets):
        def compute_cost(points):
            return linear.solve(pointcloud.PointCloud(points, targets)).reg_ot_cost

        def update_points(points, _):
            cost, gradient = jax.value_and_grad(compute_cost)(points)
            return points - 0.2 * gradient, cost

        return jax.lax.scan(update_points, sources, None, 100)

    return optimize_unless_lax(flow, run_gradient_flow), (
        0.25 * draw_normal(0, 25, 2),
        0.5 * draw_normal(1, 50, 2) + jnp.array([6, 0]),
    )


def tinygp_quasiseparable_gradient(flow):
    """Log likelihood and hyperparameter gradient of a quasiseparable Gaussian process on 5000 observations."""
    import tinygp
    from tinygp.kernels import quasisep

    def compute_loss(log_params, times, values):
        params = jax.tree.map(jnp.exp, log_params)
        kernel = quasisep.SHO(omega=params["omega"], quality=params["quality"], sigma=params["oscillator_sigma"])
        kernel += quasisep.Matern32(scale=params["scale"], sigma=params["trend_sigma"])
        process = tinygp.GaussianProcess(kernel, times, diag=params["noise_variance"], assume_sorted=True)
        return -process.log_probability(values)

    params = dict(omega=2.0, quality=3.0, oscillator_sigma=1.0, scale=5.0, trend_sigma=0.5, noise_variance=0.1)
    times = jnp.sort(500 * draw_uniform(0, 5000))
    values = jnp.sin(1.5 * times) + 0.5 * jnp.sin(0.1 * times) + 0.2 * draw_normal(1, 5000)
    return optimize_unless_lax(flow, jax.value_and_grad(compute_loss)), (jax.tree.map(jnp.log, params), times, values)


def rlax_online_q_learning(flow):
    """Online Q-learning on Catch with a Haiku MLP of 50 hidden units; returns the mean loss and mean Q-value."""
    import gymnax
    import haiku
    import optax
    import rlax

    env, env_params = gymnax.make("Catch-bsuite")
    network = haiku.without_apply_rng(haiku.transform(lambda board: haiku.nets.MLP([50, 3])(board.ravel())))
    optimizer = optax.adam(5e-3)

    def compute_loss(params, observation, action, reward, discount, next_observation):
        q_values, next_q_values = network.apply(params, observation), network.apply(params, next_observation)
        return rlax.l2_loss(rlax.q_learning(q_values, action, reward, discount, next_q_values))

    def step_agent(carry, key):
        params, optimizer_state, observation, env_state = carry
        action_key, env_key = jax.random.split(key)
        q_values = network.apply(params, observation)
        action = rlax.epsilon_greedy(0.01).sample(action_key, q_values)
        next_observation, env_state, reward, done, _ = env.step(env_key, env_state, action, env_params)
        transition = observation, action, reward, 0.99 * (1.0 - done), next_observation
        loss, gradients = jax.value_and_grad(compute_loss)(params, *transition)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state)
        carry = optax.apply_updates(params, updates), optimizer_state, next_observation, env_state
        return carry, (loss, q_values.mean())

    def train_agent(key):
        init_key, reset_key, train_key = jax.random.split(key, 3)
        observation, env_state = env.reset(reset_key, env_params)
        params = network.init(init_key, observation)
        carry = params, optimizer.init(params), observation, env_state
        losses, q_values = jax.lax.scan(step_agent, carry, jax.random.split(train_key, 2000))[1]
        return losses.mean(), q_values.mean()

    return optimize_unless_lax(flow, train_agent), (jax.random.PRNGKey(0),)


def distrax_hmm_inference(flow):
    """Forward-backward smoothing and Viterbi decoding of a 4-state Gaussian HMM on 20,000 observations."""
    import distrax

    state_count, step_count = 4, 20_000

    def infer_states(transition_matrix, means, observations):
        model = distrax.HMM(
            init_dist=distrax.Categorical(logits=jnp.zeros(state_count)),
            trans_dist=distrax.Categorical(probs=transition_matrix),
            obs_dist=distrax.Normal(means, jnp.ones(state_count)),
        )
        _, _, marginals, log_likelihood = model.forward_backward(observations)
        return log_likelihood, marginals.mean(0), jnp.bincount(model.viterbi(observations), length=state_count)

    means = 2.0 * jnp.arange(state_count)
    states = np.cumsum(np.random.default_rng(0).random(step_count) < 0.05) % state_count
    transition_matrix = 0.92 * jnp.eye(state_count) + 0.02
    return optimize_unless_lax(flow, infer_states), (
        transition_matrix,
        means,
        means[states] + draw_normal(1, step_count),
    )


def jaxley_cell_sweep(flow):
    """Sodium conductance sweep of a Hodgkin-Huxley cell with 5 branches; returns voltage statistics per value."""
    import jaxley
    from jaxley.channels import HH

    cell = jaxley.Cell(jaxley.Branch(jaxley.Compartment(), ncomp=4), parents=[-1, 0, 0, 1, 1])
    cell.insert(HH())
    current = jaxley.step_current(i_delay=5.0, i_dur=40.0, i_amp=0.1, delta_t=0.025, t_max=50.0)
    cell.branch(0).loc(0.0).stimulate(current, verbose=False)
    cell.branch(0).loc(0.0).record("v", verbose=False)
    cell.branch(4).loc(1.0).record("v", verbose=False)

    def simulate_cell(conductance):
        voltages = jaxley.integrate(cell, param_state=cell.data_set("HH_gNa", conductance, None))
        return voltages.mean(1), voltages.std(1)

    return optimize_unless_lax(flow, jax.vmap(simulate_cell)), (jnp.linspace(0.08, 0.16, 5),)


def exponax_kuramoto_sivashinsky(flow):
    """Chaotic 1D Kuramoto-Sivashinsky rollout on 200 grid points; returns statistics of the whole trajectory."""
    import exponax

    stepper = exponax.stepper.KuramotoSivashinskyConservative(1, domain_extent=100.0, num_points=200, dt=0.1)

    def simulate_field(initial_field):
        trajectory = exponax.rollout(stepper, 2000, include_init=True)(initial_field)
        return trajectory.std(), jnp.abs(trajectory).mean()

    generator = exponax.ic.RandomTruncatedFourierSeries(1, cutoff=5)
    return optimize_unless_lax(flow, simulate_field), (generator(200, key=jax.random.PRNGKey(0)),)


def pymdp_t_maze(flow):
    """Active inference rollout in the T-maze with policy_len=2; returns observation frequencies per modality."""
    from pymdp.agent import Agent
    from pymdp.envs import TMaze, rollout

    env = TMaze()
    preferences = [jnp.zeros(likelihood.shape[0]) for likelihood in env.A]
    preferences[1] = jnp.array([0.0, 3.0, -4.0])
    agent = Agent(
        env.A,
        env.B,
        preferences,
        env.D,
        policy_len=2,
        A_dependencies=env.A_dependencies,
        B_dependencies=env.B_dependencies,
    )

    def run_agent(key):
        observations = rollout(agent, env, 500, key)[1]["observation"]
        return [
            jax.nn.one_hot(jnp.int32(outcomes).ravel(), likelihood.shape[0]).mean(0)
            for outcomes, likelihood in zip(observations, env.A, strict=True)
        ]

    return optimize_unless_lax(flow, run_agent), (jax.random.PRNGKey(0),)


PROGRAMS = index_by_name(
    optimistix_ode_fit,
    lineax_poisson_cg,
    optax_lbfgs_logistic,
    optax_linear_assignment,
    tfp_hierarchical_hmc,
    ott_sinkhorn_gradient_flow,
    tinygp_quasiseparable_gradient,
    rlax_online_q_learning,
    distrax_hmm_inference,
    jaxley_cell_sweep,
    exponax_kuramoto_sivashinsky,
    pymdp_t_maze,
)
