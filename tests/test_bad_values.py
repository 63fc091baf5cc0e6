"""A bad value for any argument of any call is refused, by an error that names it."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import langevin_jax as lj
from langevin_jax import flows, inference, integrators, interop, schedules, targets

NO_NUMBER = st.sampled_from(["0.1", np.ones((2, 1, 3)), object()])
NEGATIVE = NO_NUMBER | st.floats(max_value=-1e-3) | st.sampled_from([-1, np.nan, np.inf])
NOT_POSITIVE = NEGATIVE | st.sampled_from([0, 0.0, np.float32(0)])
NO_COUNT = NO_NUMBER | st.floats() | st.integers(max_value=-1) | st.sampled_from([True, 2**64])
NO_OBJECT = NO_NUMBER | st.sampled_from([0, 0.5, [1.0]])
NO_POSITION = st.sampled_from(["0", 1j, {}, [], {"a": "b"}, np.ones(1, np.float16), jnp.sum])

BAD = {
    NEGATIVE: "temperature friction smoothness start_kl",
    NOT_POSITIVE: "step_size duration hottest limit smoothing first last delay power peak time "
    "tolerance relative_error max_gradients target_ess initial_scale blur floor num_rows",
    NO_COUNT: "num_steps num_chains record_every num_draws max_steps block_size threads bins "
    "num_replicas adaptation_steps batch_size period levels hold num_levels burn_in "
    "num_points max_iterations order",
    NO_OBJECT: "key function gradient diffusion project prox schedule log_prior constraints "
    "trackers mesh checkpoint grid constants",
    st.sampled_from(["", "low", 0]): "precision method",
    NO_OBJECT | st.sampled_from([None, jnp.sum, lj.ula]): "target integrator",
    NO_POSITION: "start particles centre metric",
}
STRATEGIES = {name: strategy for strategy, names in BAD.items() for name in names.split()}

GOOD = {
    "key": jax.random.key(0),
    "target": lj.Potential(lambda x: jnp.sum(x**2) / 2),
    "integrator": lj.ula(0.1),
    "start": np.zeros(1),
    "particles": np.linspace(-1, 1, 8)[:, None],
    "grid": flows.Grid(-6, 6, 64),
    "initial_density": flows.PointMass(0.0),
    "times": [1.0],
    "data": np.ones(100),
    "lower": 0,
    "upper": 1,
    "hottest": 2.0,
}
GOOD |= dict.fromkeys(["function", "log_likelihood", "log_prior"], jnp.sum)
GOOD |= dict.fromkeys(["diffusion", "project", "prox", "schedule"], jnp.abs)
GOOD |= dict.fromkeys(["num_steps", "batch_size", "period", "levels", "num_rows"], 16)
GOOD |= dict.fromkeys(["step_size", "duration", "tolerance", "limit", "smoothing"], 0.1)
GOOD |= dict.fromkeys(["first", "last", "peak"], 1.0)

CALLS = [
    *(getattr(integrators, name) for name in integrators.__all__),
    *(getattr(targets, name) for name in targets.__all__),
    *(getattr(schedules, name) for name in schedules.__all__),
    lj.simulate,
    lj.sample,
    lj.certify,
    lj.bias,
    lj.estimate,
    inference.extrapolate,
    inference.orders,
    interop.sgld,
    interop.preconditioned_sgld,
    flows.fokker_planck,
    flows.ula_law,
    flows.kl_flow,
    flows.chi_square_flow,
    flows.jko_entropic,
    flows.stationary_density,
    flows.spectral_gap,
    flows.mean_exit_time,
    flows.gaussian_vi,
    flows.particle_flow,
    flows.proximal_map,
]


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.__name__)
@settings(max_examples=settings().max_examples // 4)
@given(data=st.data())
def test_a_bad_value_is_refused_by_name(call, data):
    parameters = inspect.signature(call).parameters
    good = {name: GOOD[name] for name, p in parameters.items() if p.default is p.empty}
    good |= {"num_chains": 64} if "num_chains" in parameters else {}
    names = [name for name in parameters if name in STRATEGIES]
    assert names
    for name in names:
        with pytest.raises((TypeError, ValueError), match=rf"\b{name}\b"):
            call(**good | {name: data.draw(STRATEGIES[name], label=name)})
