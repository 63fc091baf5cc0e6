import jax
import jax.numpy as jnp
import numpy as np
import pytest

import langevin_jax as lj

CONSTRAINTS = {
    "positive": lj.positive,
    "between": lj.interval([-1, 0, 2], 5),
    "above": lj.interval(2, np.inf),
    "below": lj.interval(-np.inf, -1),
    "ordered": lj.ordered,
    "simplex": lj.simplex,
    "automatic": lj.Bijection(jnp.tanh, jnp.arctanh),
    "supplied": lj.Bijection(jnp.exp, jnp.log, lambda free: free),
}


@pytest.mark.parametrize("name", CONSTRAINTS)
def test_inverse_and_jacobian(name, x64):
    constraint, free = CONSTRAINTS[name], np.random.default_rng(0).normal(size=(2, 3))

    @jax.jit
    def measure(free):
        value, log_jacobian = constraint.constrain(free)
        # A simplex's density is that of all its entries but the last.
        jacobian = jax.jacfwd(lambda x: constraint.constrain(x)[0][:, :3])(free)
        outside = constraint.unconstrain(-value if name != "automatic" else 1 / value)
        return constraint.unconstrain(value), log_jacobian, jacobian.reshape(6, 6), outside

    back, log_jacobian, jacobian, outside = measure(free)
    np.testing.assert_allclose(back, free, 1e-10)
    assert log_jacobian == pytest.approx(np.linalg.slogdet(jacobian)[1], rel=1e-10)
    assert not np.isfinite(outside).all()


def gamma_beta_dirichlet(x):
    beta = x["nested"][1]
    return (
        jnp.log(x["rate"])
        - x["rate"]
        + jnp.log(beta)
        + np.arange(3) @ jnp.log(x["shares"])
        - x["nested"][0] ** 2 / 2
    )


@pytest.mark.parametrize(
    "integrator",
    [lj.mala(0.3, temperature=0.5), lj.baoab(0.15, temperature=0.5)],
    ids=["mala", "baoab"],
)
def test_the_law_is_tempered_on_the_users_scale(integrator):
    constraints = {"rate": lj.positive, "nested": (None, lj.interval(0, 1)), "shares": lj.simplex}
    target = lj.LogDensity(gamma_beta_dirichlet, constraints=constraints)
    start = {"rate": 1, "nested": (0, 0.5), "shares": [0.2, 0.3, 0.5]}
    run = lj.simulate(
        jax.random.key(0), target, integrator, start, 500, num_chains=4096,
        trackers={"moments": lj.Moments()},
    )  # fmt: skip
    # At T = 1/2 the laws are Gamma(3, 2), N(0, 1/2), Beta(3, 1) and Dirichlet(1, 3, 5).
    exact = {"rate": 1.5, "nested": (0, 0.75), "shares": np.array([1, 3, 5]) / 9}
    moments = run.tracked["moments"]
    scores = jax.tree.map(
        lambda m, v, e: (m - e) / (v / 4096) ** 0.5, moments.mean, moments.variance, exact
    )
    assert max(np.abs(score).max() for score in jax.tree.leaves(scores)) < 4


@pytest.mark.parametrize(
    ("constraints", "error", "message"),
    [
        ({"sgima": lj.positive}, ValueError, r"names \['sgima'\].*sigma"),
        ({"sigma": "positive"}, TypeError, r"must be lj\.positive"),
        ({"sigma": lj.simplex}, ValueError, "last axis of at least 2"),
        ({"sigma": lj.interval([0, 0], 2)}, ValueError, "Bounds must broadcast"),
    ],
)
def test_constraints_that_do_not_fit_are_refused(constraints, error, message):
    with pytest.raises(error, match=message):
        lj.flatten(lj.Potential(jnp.sum, constraints=constraints), {"sigma": 1.0})


@pytest.mark.parametrize("ends", [(1, 0), (-np.inf, np.inf), (0, [1, np.inf]), (0, np.nan)])
def test_bad_intervals_are_refused(ends):
    with pytest.raises(ValueError, match="interval needs"):
        lj.interval(*ends)
