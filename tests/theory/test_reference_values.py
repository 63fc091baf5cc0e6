"""Reference figures at d = 1 and t = 1, from exact laws on a grid."""

import numpy as np
import pytest

from benchmarks.exact import bounds, truth
from langevin_jax import theory
from langevin_jax.theory import Constants, InitialLaw

pytestmark = pytest.mark.usefixtures("x64")
NORMAL, COSINE = 0.0, 2.0  # the amplitude a in U = x^2/2 + a cos(x)


def constants(amplitude):
    if amplitude == NORMAL:
        return Constants(1, 1.0, 0.0, 1.0, 0.0, 0.0)
    return Constants(1, 3.0, 2.0, 0.5, 2.0, 0.0)


# The case; then exact KL, I_N, Girsanov, Proposition 1, default, recursive and closed form.
TABLE = {
    (NORMAL, 1, 0.25, 0.1): "1.155846e-3 1.047065 2.5953e-2 7.9454e-2 4.9224e-3 1.4257e-2 0.40550",
    (
        NORMAL,
        1,
        0.25,
        0.01,
    ): "1.078849e-5 1.106357 2.5093e-3 7.3833e-4 3.5264e-5 1.1739e-4 4.028e-3",
    (NORMAL, 2, 0, 0.01): "1.873647e-5 1.148934 2.5192e-3 1.4693e-3 1.2227e-4 2.4164e-4 5.9508e-3",
    (COSINE, 0, 1, 0.02): "7.392070e-5 0.827568 4.5164e-2 6.5826e-2 3.1804e-3 3.2933e-2 2.0979",
    (COSINE, 0, 1, 0.01): "1.834881e-5 0.840045 2.2541e-2 1.6221e-2 7.0992e-4 7.5274e-3 0.51801",
    (COSINE, 1, 0, 0.01): "2.237401e-5 1.082211 2.2541e-2 2.1366e-2 1.7705e-3 9.1015e-3 0.54251",
}


@pytest.mark.parametrize("case", TABLE)
def test_table(case):
    amplitude, mean, variance, h = case
    expected = np.array(TABLE[case].split(), float)
    run = constants(amplitude), InitialLaw.gaussian(mean, variance), h, round(1 / h)
    kl, *sums = bounds(*case)
    explicit = theory.kl_to_diffusion(*run).kl, theory.kl_to_diffusion_closed_form(*run).kl
    np.testing.assert_allclose([kl, truth(*case).fisher[-1]], expected[:2], 1e-6)
    np.testing.assert_allclose([*sums, *explicit], expected[2:], 5e-5)


@pytest.mark.parametrize("case", [case[:3] for case in TABLE if case[3] == 0.01])
def test_slopes_and_looseness(case):
    amplitude, _, variance = case
    coarse = bounds(*case, 0.01)
    kl, girsanov, mou, _ = np.log2(coarse / bounds(*case, 0.005)).round(2)
    assert 2.0 <= kl <= 2.01
    assert 1.0 <= girsanov <= 1.01
    assert mou == 2.01 if variance else 1.91 <= mou <= 1.95
    ranges = {
        NORMAL: [(130, 230), (68, 78), (3.3, 6.5)],
        COSINE: [(1000, 1200), (880, 960), (39, 79)],
    }
    for bound, (least, most) in zip(coarse[1:], ranges[amplitude], strict=True):
        assert least <= float(f"{bound / coarse[0]:.2g}") <= most


def test_proposition_1_is_worse_than_girsanov_in_100_dimensions():
    kl, *sums = bounds(COSINE, 0, 1, 0.01, copies=100)
    assert np.round(sums / kl).tolist() == [1228, 69946, 307]


@pytest.mark.parametrize("case", [case for case in TABLE if case[0] == COSINE])
def test_fisher_bounds_hold_in_the_cosine_well(case):
    known, h, exact = constants(COSINE), case[3], truth(*case).fisher
    steps, before, after = np.arange(1, len(exact)), exact[:-1], exact[1:] * (1 - 1e-12)
    one_step = theory.fisher_lipschitz(known, h, before)
    assert np.all(after <= one_step)
    assert np.all(one_step <= theory.fisher_stam_step(known, h, before))
    assert np.all(after <= theory.fisher_lipschitz(known, h, exact[0], steps))
    assert np.all(after <= theory.fisher_envelope(known, h, exact[0], steps))
    assert np.all(after.cumsum() / steps <= theory.fisher_average(known, h, exact[0], steps))
