"""Fixtures shared by the tests and the docstring examples."""

import jax
import pytest
from hypothesis import settings

from benchmarks.harness import reference_posteriors
from tests.quick_compiles import compiled_as_usual, optimised, quick_compiles  # noqa: F401

jax.config.update("jax_num_cpu_devices", 8)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("seeded")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="session")
def posteriors():
    """The module that loads the reference posteriors, which are not part of the project."""
    module = reference_posteriors()
    if module is None:
        pytest.skip("no reference posteriors: set LANGEVIN_JAX_POSTERIORS to their folder")
    return module


@pytest.fixture(autouse=True, scope="module")
def release_compiled_programs():
    """Thousands of live programs would exhaust the process's memory maps."""
    yield
    jax.clear_caches()
