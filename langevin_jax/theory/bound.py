"""A bound on a KL divergence, and the bounds on other distances that follow from it."""

from typing import Any, Self

from langevin_jax.core.errors import Status
from langevin_jax.core.pytree import pytree_dataclass, static
from langevin_jax.theory.arithmetic import assume, formula, namespace, provided, where


@pytree_dataclass
class Bound:
    """A proven upper bound, with every constant explicit.

    Attributes:
        kl: In nats. NaN if an assumption failed under a trace.
        held: For each of `assumptions`, whether it held.
        assumptions: Those that could be checked. The constants themselves are taken on trust.
    """

    kl: Any
    held: tuple[Any, ...]
    assumptions: tuple[str, ...] = static()

    @classmethod
    def bind_argument(cls, conditions: dict[str, Any], kl: Any) -> Self:
        return cls(provided(conditions, kl), tuple(conditions.values()), tuple(conditions))

    @property
    def status(self) -> Any:
        held = namespace(self.held).broadcast_arrays(*self.held)
        return where(sum(held) == len(held), Status.OK.value, Status.ASSUMPTION_FAILED.value)

    @property
    def total_variation(self) -> Any:
        return total_variation(self.kl)

    def check(self) -> Self:
        """Raise `ValueError`, naming the assumption, if one failed."""
        assume(dict(zip(self.assumptions, self.held, strict=True)))
        return self


@formula
def total_variation(kl: Any) -> Any:
    """Pinsker's bound on total variation from a bound on KL.

    >>> float(total_variation(0.02))
    0.1
    """
    return provided({"kl >= 0": ~(kl < 0)}, namespace(kl).minimum(kl / 2, 1) ** 0.5)


@formula
def wasserstein(kl: Any, log_sobolev: Any) -> Any:
    """A bound on W2(p, q), and so on W1, from KL(p, q) and the log-Sobolev constant of q.

    The target's constant converts `kl_to_target`. It does not convert `kl_to_diffusion`.
    """
    if log_sobolev is None:
        raise ValueError("KL bounds a Wasserstein distance only given a log_sobolev constant.")
    conditions = {"kl >= 0": ~(kl < 0), "log_sobolev > 0": log_sobolev > 0}
    return provided(conditions, (2 * kl / log_sobolev) ** 0.5)
