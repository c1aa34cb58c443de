"""Gradients of small loops under `vmap`."""

import jax
import jax.numpy as jnp

from benchmarks.programs import BATCH_SIZES, draw_normal, draw_uniform, index_by_name, make_sized_programs
from benchmarks.programs.time_series import kalman


def filter_bank_gradient(flow):
    """The gradient of each of many Kalman filters."""
    f, (F, H, _) = kalman(flow)
    Fs = F + draw_normal(3, 250, 4, 4, scale=0.02)
    return jax.vmap(jax.grad(f), (0, None, 0)), (Fs, H, draw_normal(4, 250, 100, 2))


def pendulums_gradient(flow):
    """The gradient of a mean cost with respect to unbatched gains."""

    def compute_cost(gains, start):
        def step(s, _):
            torque = jnp.tanh(gains @ s)
            return s + 0.02 * jnp.array([s[1], torque - jnp.sin(s[0])]), s @ s

        return flow.scan(step, start, length=300)[1].sum()

    return jax.grad(lambda g, s: jax.vmap(compute_cost, (None, 0))(g, s).mean()), (
        jnp.array([-0.5, -0.5]),
        draw_normal(0, 1000, 2),
    )


def dosing_gradient(batch_size, flow):
    """The gradient of a two-compartment model's loss with respect to the population's rates."""

    def compute_patient_loss(log_rates, effects, measured):
        absorption, exchange, capacity, saturation = jnp.exp(log_rates + effects)

        def simulate_hour(amounts, inputs):
            gut, blood, tissue = amounts
            dose, level = inputs
            uptake, tissue_flux = absorption * (gut + dose), exchange * (blood - tissue)
            blood += uptake - tissue_flux - capacity * blood / (saturation + blood)
            return (gut + dose - uptake, blood, tissue + tissue_flux), (jnp.log(blood + 0.01) - jnp.log(level)) ** 2

        doses = jnp.where(jnp.arange(len(measured)) % 12 == 0, 1.0, 0.0)
        return flow.scan(simulate_hour, (0.0, 0.0, 0.0), (doses, measured))[1].mean()

    compute_loss = lambda *args: jax.vmap(compute_patient_loss, (None, 0, 0))(*args).mean()
    patients = draw_uniform(0, batch_size, 4, low=-0.3, high=0.3), draw_uniform(1, batch_size, 48, low=0.1)
    return jax.grad(compute_loss), (jnp.log(jnp.array([0.4, 0.1, 0.2, 1.0])), *patients)


def catchments_gradient(batch_size, flow):
    """For each catchment, the gradient of a snow and soil model's error in runoff."""

    def compute_loss(parameters, rain, temperature, gauge):
        melt_rate, capacity, shape, recession = parameters * jnp.array([3, 100, 2, 0.1])

        def simulate_day(stores, weather):
            snow, soil, ground = stores
            rain, temperature = weather
            snowfall = jnp.where(temperature < 0, rain, 0)
            melt = jnp.minimum(snow, melt_rate * jax.nn.relu(temperature))
            water = rain - snowfall + melt
            recharge = water * jnp.clip(soil / capacity, 0.01, 1) ** shape
            runoff = recession * ground
            return (snow + snowfall - melt, 0.98 * soil + water - recharge, ground + recharge - runoff), runoff

        return jnp.mean((flow.scan(simulate_day, (0.0, 40.0, 10.0), (rain, temperature))[1] - gauge) ** 2)

    records = (
        12 * draw_uniform(1, batch_size, 60) ** 4,
        draw_uniform(2, batch_size, 60, low=-5, high=15),
        draw_uniform(3, batch_size, 60, high=2),
    )
    return jax.vmap(jax.grad(compute_loss)), (draw_uniform(0, batch_size, 4, low=0.7, high=1.3), *records)


def pulses_gradient(batch_size, flow):
    """The gradient of a pulse's fidelity, averaged over detuned qubits."""
    pauli = jnp.array([[[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]])

    def compute_fidelity(pulse, detuning, dt=0.2):
        def evolve(state, drive):
            field = jnp.append(drive, detuning)
            strength = jnp.linalg.norm(field)
            axis = jnp.tensordot(field / strength, pauli, 1)
            return (jnp.cos(strength * dt) * jnp.eye(2) - 1j * jnp.sin(strength * dt) * axis) @ state, None

        return abs(flow.scan(evolve, jnp.array([1 + 0j, 0]), pulse)[0][1]) ** 2

    compute_mean_fidelity = lambda *args: jax.vmap(compute_fidelity, (None, 0))(*args).mean()
    return jax.grad(compute_mean_fidelity), (
        draw_uniform(0, 16, 2, low=0.1, high=0.5),
        draw_uniform(1, batch_size, low=-0.5, high=0.5),
    )


SIZES = {
    dosing_gradient: BATCH_SIZES,
    catchments_gradient: BATCH_SIZES,
    pulses_gradient: BATCH_SIZES,
}
PROGRAMS = index_by_name(filter_bank_gradient, pendulums_gradient) | make_sized_programs(SIZES)
