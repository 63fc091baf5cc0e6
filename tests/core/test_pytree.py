import jax
import pytest

import langevin_jax as lj


@pytest.mark.smoke
def test_classes_with_the_same_fields_are_different_structures():
    """Otherwise `jit` may run one scheme's program for the other."""
    assert jax.tree.structure(lj.ula(0.1)) != jax.tree.structure(lj.mala(0.1))
    assert jax.tree.structure(lj.ula(0.1)) == jax.tree.structure(lj.ula(0.2))
