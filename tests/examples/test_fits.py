import jax
import pytest

import stagedflow as sf
from examples import adaptive_ode, kalman


def test_kalman_loss_matches_lax():
    positions = kalman.simulate(200)
    (first_loss, last_loss, _), expected = kalman.fit(sf, positions, 20), kalman.fit(jax.lax, positions, 20)
    assert last_loss < first_loss - 0.03
    assert (first_loss, last_loss) == pytest.approx(expected[:2], rel=1e-3)


def test_adaptive_ode_finds_the_damping(capsys):
    assert adaptive_ode.fit(adaptive_ode.solve(0.5), guess=0.2) == pytest.approx(0.5, abs=1e-2)
    assert "fitting: 100%" in capsys.readouterr().err
