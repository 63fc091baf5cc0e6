"""Fixtures for tests whose programs run for far less time than they take to compile."""

import jax
import pytest


@pytest.fixture(autouse=True)
def quick_compiles(request):
    """Skip most XLA optimisations. Smoke tests are compiled as users' programs are."""
    if request.node.get_closest_marker("smoke") or "compiled_as_usual" in request.fixturenames:
        yield
        return
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", "optimised" not in request.fixturenames)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture
def optimised():
    """For tests that compute for longer than they compile."""


@pytest.fixture
def compiled_as_usual():
    """For tests that compare bits, which differ between ways of compiling."""
