"""Reading what a user tells `certify` of the target and the start."""

import dataclasses
import math
from typing import Any

import numpy as np

from langevin_jax.core.constants import Constants
from langevin_jax.core.errors import (
    is_concrete,
    validate_positive,
)
from langevin_jax.core.structure import Structure, as_position
from langevin_jax.core.target import FlatTarget


def read_constants(
    flat: FlatTarget, constants: Any, smoothness: Any, bend: Any, log_sobolev: Any, start_kl: Any
) -> Constants:
    size = flat.structure.size
    if constants is None:
        constants = Constants(size, is_gradient=flat.target.has_density)
    if not isinstance(constants, Constants):
        raise TypeError(f"constants must be a lj.theory.Constants, not {constants!r}.")
    if constants.dimension != size:
        raise ValueError(f"The start has dimension {size}, the constants {constants.dimension}.")
    is_unbounded = is_concrete(bend) and np.ndim(bend) == 0 and bend == math.inf
    named = {"smoothness": smoothness, "log_sobolev": log_sobolev}
    named |= {"hessian_lipschitz": None if is_unbounded else bend}
    known = dataclasses.replace(constants, **{n: x for n, x in named.items() if x is not None})
    known = known.completed()
    if start_kl is not None:
        validate_positive("start_kl", start_kl, allow_zero=True)
        known.require("log_sobolev", purpose="The distance to the target")
    elif log_sobolev is not None:
        raise ValueError("The distance to the target needs start_kl as well as log_sobolev.")
    return Constants(
        size,
        known.smoothness,
        math.inf if is_unbounded else known.hessian_lipschitz,
        log_sobolev=None if start_kl is None else known.log_sobolev,
        is_gradient=known.is_gradient,
    )


def read_fisher(start_fisher: Any, free: Structure) -> Any:
    if start_fisher is None:
        return math.inf
    fisher = as_position(start_fisher, "start_fisher")
    if getattr(fisher, "shape", None) not in ((), (free.size,)):
        raise ValueError(f"start_fisher must be a number, or a vector of {free.size} numbers.")
    return fisher
