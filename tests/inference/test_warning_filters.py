import threading
import warnings

import jax
import pytest

import langevin_jax as lj
from langevin_jax.core.errors import warn_not_converged


class StopEstimateError(Exception):
    pass


def test_estimate_suppresses_convergence_warnings_only_in_its_own_thread(monkeypatch):
    def warn_in_two_threads(*args, **kwargs):
        warn_not_converged("tuning", stacklevel=1)
        thread = threading.Thread(target=warnings.warn, args=("other", lj.ConvergenceWarning))
        thread.start()
        thread.join()
        raise StopEstimateError

    monkeypatch.setattr("langevin_jax.inference.multilevel.adjusted.sample", warn_in_two_threads)
    with warnings.catch_warnings(record=True, action="always") as records:
        with pytest.raises(StopEstimateError):
            lj.estimate(
                jax.random.key(0), lj.Potential(lambda x: x**2), lambda x: x, 0.0, tolerance=0.1
            )
        warn_not_converged("later", stacklevel=1)
    assert [str(record.message) for record in records] == ["other", "later"]
