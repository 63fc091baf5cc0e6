import jax
import pytest

from langevin_jax.core.constants import Constants


def test_strong_convexity_implies_the_weaker_constants():
    found = Constants(2, strong_convexity=2.0, drift_at_origin=4.0).completed()
    assert (found.log_sobolev, found.poincare) == (2.0, 2.0)
    # f(x) = 4 - 2x has <f, x> = -x^2 + 4 - (x - 2)^2.
    assert (found.dissipativity, found.dissipativity_offset) == (1.0, 4.0)


def test_given_constants_are_kept_and_may_be_traced():
    given = Constants(2, smoothness=3.0, strong_convexity=1.0, log_sobolev=1.5)
    found = jax.jit(Constants.completed)(given)
    assert (found.log_sobolev, found.poincare, found.dissipativity) == (1.5, 1.5, None)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"smoothness": -1.0}, "smoothness"),
        ({"hessian_lipschitz": float("inf")}, "hessian_lipschitz"),
        ({"log_sobolev": 0.0}, "log_sobolev"),
        ({"smoothness": 1.0, "dissipativity": 2.0}, "cannot exceed smoothness"),
    ],
)
def test_impossible_constants_are_refused(given, cause):
    with pytest.raises(ValueError, match=cause):
        Constants(1, **given).check()


def test_missing_constants_are_named():
    with pytest.raises(ValueError, match="smoothness and poincare"):
        Constants(1, log_sobolev=1.0).require("smoothness", "log_sobolev", "poincare")
