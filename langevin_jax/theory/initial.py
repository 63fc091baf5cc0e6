"""What a bound needs to know about the law that the chains start from."""

import math
from typing import Any, Self

import jax

from langevin_jax.core.constants import Constants
from langevin_jax.core.pytree import PyTree, pytree_dataclass, static
from langevin_jax.theory.arithmetic import assume, formula, namespace, provided


@pytree_dataclass
class InitialLaw:
    """Facts about the law of X_0, or upper bounds on them. `None` means unknown.

    Attributes:
        fisher_information: E |grad log p_0|^2; infinite for a point, or if unknown.
        second_moment: E |X_0|^2.
        fourth_moment: E |X_0|^4.
        mean_potential: E U(X_0), with U shifted so that it is nowhere negative.
        mean_square_potential: E U(X_0)^2, for the same U.
        kl: KL(p_0, target).
        chi_square: chi^2(p_0, target).
        dimension: Compared with the constants', if given.

    >>> float(InitialLaw.gaussian([1.0, 0.0], 0.25).fisher_information)
    8.0
    """

    fisher_information: Any = math.inf
    second_moment: Any = None
    fourth_moment: Any = None
    mean_potential: Any = None
    mean_square_potential: Any = None
    kl: Any = None
    chi_square: Any = None
    dimension: int | None = static(default=None)

    @classmethod
    def point(cls, position: PyTree, potential: Any = None) -> Self:
        """All chains at one position. `potential` is U there, for a U that is nowhere negative."""
        square = None if potential is None else potential**2
        return cls.gaussian(position, 0.0, mean_potential=potential, mean_square_potential=square)

    @classmethod
    def gaussian(cls, mean: PyTree, variance: PyTree = 1.0, **known: Any) -> Self:
        """Independent normal coordinates, with one variance or one each; `known` sets fields."""
        return cls(**_gaussian_facts(mean, variance), **known)

    @classmethod
    def at_mode(
        cls, constants: Constants, mode: PyTree, log_density_at_mode: float | None = None
    ) -> Self:
        """N(mode, Id / smoothness), whose KL to the target can be bounded.

        Args:
            constants: With smoothness, and strong convexity unless the density is given.
            mode: A point where grad U vanishes.
            log_density_at_mode: -U(mode) - log Z, or a lower bound on it.
        """
        constants.check()
        require_gradient(constants)
        (smoothness,), half = constants.require("smoothness"), constants.dimension / 2
        xp = namespace(constants)
        if log_density_at_mode is None:
            (alpha,) = constants.require("strong_convexity", purpose="Without the density, this KL")
            kl = half * xp.log(smoothness / alpha)
        else:
            kl = half * xp.log(smoothness / (2 * math.pi)) - log_density_at_mode
            kl = provided({"smoothness allows this density at the mode": kl > -1e-6 * half}, kl)
        return cls.gaussian(mode, 1 / smoothness, kl=namespace(kl).maximum(kl, 0))

    def require(self, *names: str) -> tuple[Any, ...]:
        """The named facts, or a refusal that lists those not known."""
        if missing := [name for name in names if getattr(self, name) is None]:
            raise ValueError(f"This bound needs the start's {' and '.join(missing)}.")
        return tuple(getattr(self, name) for name in names)

    def conditions(self, constants: Constants) -> dict[str, Any]:
        """What must hold for these facts and these constants to make sense, for `assume`."""
        constants.check()
        if self.dimension not in (None, constants.dimension):
            raise ValueError(
                f"The start has dimension {self.dimension}, the constants {constants.dimension}."
            )
        conditions = {"the start's fisher_information is positive": self.fisher_information > 0}
        for owner, facts in (("start", self), ("target", constants)):
            for path, value in jax.tree.leaves_with_path(facts):
                name = jax.tree_util.keystr(path, simple=True)
                conditions[f"the {owner}'s {name} is not negative"] = value >= 0
        assume(conditions)
        return conditions


def require_gradient(constants: Constants) -> None:
    assume({"the drift is a gradient": constants.is_gradient})


@formula
def _gaussian_facts(mean: PyTree, variance: PyTree) -> dict[str, Any]:
    xp = namespace(mean, variance)
    mean, variance = (
        xp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(tree)])
        for tree in (mean, variance)
    )
    if variance.size not in (1, mean.size):
        raise ValueError(f"There are {mean.size} means but {variance.size} variances.")
    variance = provided({"variance >= 0": variance >= 0}, xp.broadcast_to(variance, mean.shape))
    second = xp.sum(mean**2 + variance)
    return {
        "fisher_information": xp.sum(1 / variance),
        "second_moment": second,
        "fourth_moment": second**2 + xp.sum(2 * variance**2 + 4 * variance * mean**2),
        "dimension": mean.size,
    }
