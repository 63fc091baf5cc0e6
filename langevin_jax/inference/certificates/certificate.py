"""What `certify` returns."""

from typing import Any

import jax
import numpy as np
from jax import Array

from langevin_jax import theory
from langevin_jax.core.errors import Status, is_concrete
from langevin_jax.core.pytree import pytree_dataclass, static
from langevin_jax.engine.backends.base import BackendReport
from langevin_jax.engine.run import raise_failure
from langevin_jax.engine.sharding import to_host

_REMEDIES = {
    "smoothness": "If the drift is not Lipschitz, no KL bound applies; use lj.bias.",
    "hessian_lipschitz": "If there is no such constant, pass math.inf for Girsanov's bound alone.",
    "start_fisher": "The start is too concentrated for it; leave it out if it is not known.",
    "start_kl": "It cannot be negative, and from a point it is infinite.",
    "1 / log_sobolev": "It must be positive, and for a potential at least 1 / smoothness.",
}


@pytree_dataclass
class Claim:
    """A number that the bound rests on, and the least that the chains allow it to be."""

    value: Array
    least: Array

    @property
    def is_refuted(self) -> Array:
        return ~(self.value >= self.least)


def refuse_refuted(claims: dict[str, Claim]) -> None:
    for name, claim in claims.items():
        value, least = (np.ravel(x) for x in np.broadcast_arrays(claim.value, claim.least))
        for index in np.flatnonzero(claim.is_refuted):
            raise ValueError(
                f"{name} is given as {value[index]:.4g}, but the chains show that it is at least "
                f"{least[index]:.4g}. {_REMEDIES[name]}"
            )


@pytree_dataclass
class Certificate:
    """Bounds on KL(ULA's law, the diffusion's law at the same time), each of shape (record,).

    They hold up to the Monte Carlo error of the chains' means. Under a trace, failure gives NaN.

    Attributes:
        times: Since the start.
        kl: The best bound: at each step, the lesser of Girsanov's and the sharpened Proposition 1.
        kl_error: Its standard error.
        kl_mou: Proposition 1 of Mou et al.
        kl_girsanov: The first-order bound.
        kl_to_target: A bound on KL(ULA's law, the target); None unless `start_kl` was given.
        kl_to_target_error: Its standard error.
        terms: The parts of `kl`. "girsanov" is from the steps at which that bound was the lesser.
            The others are shared among "fisher" (L and the law's roughness), "smoothness" (L^2 and
            the noise) and "hessian" (M).
        fisher_information: The upper bound on that of ULA's law.
        constants: As used.
        claims: For each constant, the value used and the least that the chains allow.
        backend_report: What `backend` shows.
        estimated: The constants that were estimated along the chains.
    """

    times: Array
    kl: Array
    kl_error: Array
    kl_mou: Array
    kl_girsanov: Array
    kl_to_target: Any
    kl_to_target_error: Any
    terms: dict[str, Array]
    fisher_information: Array
    constants: theory.Constants
    claims: dict[str, Claim]
    failed_at: Array
    status: Array
    backend_report: BackendReport
    estimated: tuple[str, ...] = static()

    @property
    def backend(self) -> str:
        """It starts with "fused" or "xla", and gives the reason for that back end."""
        return str(self.backend_report)

    @property
    def is_certificate(self) -> bool:
        """False if a constant was estimated: all is then an estimate, which may be too low."""
        return not self.estimated

    @property
    def total_variation(self) -> Array:
        """From the diffusion's law, by Pinsker's inequality."""
        return theory.total_variation(self.kl)

    @property
    def total_variation_to_target(self) -> Any:
        return None if self.kl_to_target is None else theory.total_variation(self.kl_to_target)

    @property
    def wasserstein_to_target(self) -> Any:
        """W2, and so W1."""
        if self.kl_to_target is None:
            return None
        return theory.wasserstein(self.kl_to_target, self.constants.log_sobolev[..., None])  # type: ignore[index]

    @property
    def dominant_term(self) -> Any:
        """The name of the largest of `terms` at the last record; for a batch, a list of names."""
        last = np.stack([np.asarray(term)[..., -1] for term in self.terms.values()])
        return np.array(list(self.terms))[last.argmax(0)].tolist()

    def check(self) -> "Certificate":
        """Raise if the chains failed or refuted a constant. Call it after a `jit` or `vmap`."""
        status = np.asarray(self.status)
        if (failed := np.where(status == Status.ASSUMPTION_FAILED, 0, status)).any():
            raise_failure(failed, to_host(self.failed_at), self)
        refuse_refuted(self.claims)
        return self

    def __repr__(self) -> str:
        if not (isinstance(self.kl, jax.Array) and is_concrete(self.kl)) or self.kl.ndim != 1:
            return f"Certificate(kl={self.kl!r}, estimated={self.estimated})"
        if self.status != Status.OK:
            return f"No certificate: {Status(int(self.status)).name}. Call check() for the cause."
        sign, verdict = "<=", "A certificate, given the constants."
        if self.estimated:
            used = (f"{name} ({getattr(self.constants, name):.3g})" for name in self.estimated)
            sign = "<~"
            verdict = f"An estimate, not a certificate: {' and '.join(used)} came from the chains."
        return (
            f"At t = {self.times[-1]:.4g}, KL(ULA, diffusion) {sign} {self.kl[-1]:.3g} +- "
            f"{self.kl_error[-1]:.1g} and TV {sign} {self.total_variation[-1]:.3g}; the "
            f"{self.dominant_term} term dominates.\n{verdict}"
        )
