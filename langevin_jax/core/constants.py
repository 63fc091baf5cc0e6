"""The constants of a target that error bounds are stated in."""

import dataclasses
from typing import Any

from langevin_jax.core.errors import is_concrete, validate_count, validate_positive
from langevin_jax.core.pytree import pytree_dataclass, static

_NON_NEGATIVE = ("smoothness", "hessian_lipschitz", "dissipativity_offset", "drift_at_origin")
_POSITIVE = ("dissipativity", "strong_convexity", "log_sobolev", "poincare")


@pytree_dataclass
class Constants:
    """Regularity constants of a drift f on R^d. `None` means unknown, or not finite.

    Each is a statement about all of R^d, and need not be the sharpest constant. A maximum over
    sampled points underestimates a supremum, and certifies nothing.

    Attributes:
        dimension: d.
        smoothness: L, with |f(x) - f(y)| <= L |x - y|.
        hessian_lipschitz: M, the Lipschitz constant of f's Jacobian in the operator norm.
        dissipativity: m, with <f(x), x> <= -m |x|^2 + beta.
        dissipativity_offset: beta.
        drift_at_origin: |f(0)|.
        strong_convexity: alpha, with Hess U >= alpha Id.
        log_sobolev: rho, with KL(p, target) <= FI(p, target) / (2 rho) for every distribution p.
        poincare: lambda, with Var g <= E |grad g|^2 / lambda under the target.
        is_gradient: Whether f = -grad U.

    >>> known = Constants(3, smoothness=4.0, strong_convexity=2.0, drift_at_origin=0.0)
    >>> known.completed().require("log_sobolev", "dissipativity")
    (2.0, 2.0)
    """

    dimension: int = static()
    smoothness: float | None = None
    hessian_lipschitz: float | None = None
    dissipativity: float | None = None
    dissipativity_offset: float | None = None
    drift_at_origin: float | None = None
    strong_convexity: float | None = None
    log_sobolev: float | None = None
    poincare: float | None = None
    is_gradient: bool = static(default=True)

    def completed(self) -> "Constants":
        """Validate these constants, and fill in the unknown ones that they imply."""
        self.check()
        alpha, drift_norm = self.strong_convexity, self.drift_at_origin
        rho = alpha if self.log_sobolev is None else self.log_sobolev
        implied: dict[str, Any] = {
            "log_sobolev": rho,
            "poincare": rho if self.poincare is None else self.poincare,
        }
        if self.dissipativity is None and alpha is not None and drift_norm is not None:
            implied |= compute_linear_dissipativity(alpha, drift_norm)
        return dataclasses.replace(self, **implied)

    def require(self, *names: str, purpose: str = "This bound") -> tuple[Any, ...]:
        """The named constants, or a `ValueError` that lists those that are None."""
        if missing := [name for name in names if getattr(self, name) is None]:
            raise ValueError(
                f"{purpose} needs the target's {' and '.join(missing)}, which the constants leave "
                "unknown or infinite."
            )
        return tuple(getattr(self, name) for name in names)

    def check(self) -> None:
        """Raise on values that no drift can have. For tracers only the shape is checked."""
        validate_count("dimension", self.dimension)
        for name in _NON_NEGATIVE + _POSITIVE:
            if (value := getattr(self, name)) is not None:
                validate_positive(name, value, allow_zero=name in _NON_NEGATIVE)
        # Each is an asymptotic or mean curvature, so L is an upper bound on it.
        for name in _POSITIVE if self.is_gradient else ("dissipativity",):
            value, smoothness = getattr(self, name), self.smoothness
            if value is None or smoothness is None or not is_concrete(value, smoothness):
                continue
            if value > smoothness * (1 + 1e-6):
                raise ValueError(f"{name} ({value}) cannot exceed smoothness ({smoothness}).")


def compute_linear_dissipativity(contraction: Any, drift_at_origin: Any) -> dict[str, Any]:
    """m and beta for a drift with <f(x), x> <= -contraction |x|^2 + |f(0)| |x|."""
    return {
        "dissipativity": contraction / (1 + (drift_at_origin > 0)),
        "dissipativity_offset": drift_at_origin**2 / (2 * contraction),
    }
