import pytest

from langevin_jax.engine.backends import selection


@pytest.fixture
def auto_selects_kernels(monkeypatch):
    """Let "auto" choose the host build as it chooses a GPU kernel, with no cached selections."""
    find_obstacle = selection._find_obstacle
    monkeypatch.setattr(selection, "_find_obstacle", lambda _, *rest: find_obstacle("fused", *rest))
    monkeypatch.setattr(selection, "_selections", {})
