"""What a call is timed on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import langevin_jax as lj

LEAVES = 200
STEP = 0.05


class ScalarOrSchedule(NamedTuple):
    """A size, a dtype and a form of position."""

    size: str = "usual"
    dtype: str = "float32"
    form: str = "flat"

    @property
    def label(self) -> str:
        unusual = [
            part for part, usual in zip(self, ScalarOrSchedule(), strict=True) if part != usual
        ]
        return ", ".join(unusual) or "usual"

    def pick(self, small: Any, usual: Any, large: Any = None) -> Any:
        """The value for this size. Unless given, the large one is ten times the usual."""
        return {"small": small, "usual": usual, "large": large or 10 * usual}[self.size]

    @property
    def chains(self) -> int:
        return self.pick(8, 256)

    @property
    def steps(self) -> int:
        return self.pick(20, 200, 200)

    def normal(self, *shape: int, seed: int = 0) -> Array:
        return jnp.asarray(np.random.default_rng(seed).normal(size=shape), self.dtype)

    def position(self, *batch: int) -> Any:
        """20 numbers, or 600 in the leaves of a pytree."""
        if self.form == "flat":
            return self.normal(*batch, 20)
        return {f"p{i}": self.normal(*batch, 1 + i % 5, seed=i) for i in range(LEAVES)}


USUAL = ScalarOrSchedule()
SMALL, LARGE = ScalarOrSchedule("small"), ScalarOrSchedule("large")
DOUBLE, TREE = ScalarOrSchedule(dtype="float64"), ScalarOrSchedule(form="pytree")


class Call(NamedTuple):
    """A function with its traced arguments, and plain JAX for the same job if there is any."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...] = ()
    plain: Callable[..., Any] | None = None
    traces: bool = True


class Case(NamedTuple):
    """A call for any setting.

    Attributes:
        settings: Those of a default run.
        takes_pytrees: Whether the call has positions that can be a pytree.
    """

    build: Callable[[ScalarOrSchedule], Call]
    settings: tuple[ScalarOrSchedule, ...] = (USUAL,)
    takes_pytrees: bool = True


def potential(position: Any) -> Array:
    """Hyperbolic wells, with a curvature between 1 and 1.5."""
    return sum(jnp.sum(x**2 + jnp.sqrt(1 + (x - 1) ** 2)) for x in jax.tree.leaves(position)) / 2


def first(position: Any) -> Array:
    return jax.tree.leaves(position)[0].ravel()[0]


TARGET = lj.Potential(potential)
