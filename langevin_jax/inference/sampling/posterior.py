"""The result of `sample`."""

import html
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from langevin_jax.core.errors import (
    DivergenceError,
    Status,
    format_truncated_list,
    warn_not_converged,
)
from langevin_jax.core.pytree import PyTree, pytree_dataclass, static
from langevin_jax.core.rounding import USE_FLOAT64
from langevin_jax.core.structure import Structure
from langevin_jax.core.target import AxisNames
from langevin_jax.diagnostics import Diagnostics
from langevin_jax.engine.backends.base import BackendReport
from langevin_jax.engine.step import NO_FAILURE_STEP
from langevin_jax.inference.sampling.convergence.messages import describe_failed_checks
from langevin_jax.inference.sampling.convergence.verdict import Verdict
from langevin_jax.inference.sampling.export import to_arviz
from langevin_jax.inference.sampling.sampler import SamplerState
from langevin_jax.inference.sampling.summary import Names, Summary
from langevin_jax.integrators.trajectories import MALT


@pytree_dataclass
class Posterior:
    """Draws and their convergence checks. After a `vmap`, `posterior[i]` is one batch entry.

    Attributes:
        draws: In constrained space, each leaf (chain, draw, ...). NaN if the call failed.
        diagnostics: Mean, sd, quantiles, MCSE, ESS and R-hat, each shaped like one draw.
        verdict: The checks behind `converged`.
        potentials: Of the draws, with the constraints' Jacobian, (chain, draw).
        divergences: Divergent trajectories since the previous draw, (chain, draw).
        acceptance_rate: Of each chain, excluding warm-up.
        state: Pass it as the start of `sample` for more draws.
        num_steps: Gradients that each chain evaluated, warm-up included.
        invalid_proposals: Proposals rejected for not being finite, warm-up included, (chain,).
        failed_at: 0 for a chain that found no finite start, and otherwise the largest int32.
    """

    draws: PyTree
    diagnostics: Diagnostics
    verdict: Verdict
    potentials: Array
    divergences: Array
    acceptance_rate: Array
    state: SamplerState
    num_steps: Array
    invalid_proposals: Array
    failed_at: Array
    free_structure: Structure = static()
    backend_report: BackendReport
    axis_names: AxisNames = static(default=())

    @property
    def backend(self) -> str:
        """It starts with "fused" or "xla", and gives the reason for that back end."""
        return str(self.backend_report)

    @property
    def status(self) -> Array:
        return self.verdict.status

    @property
    def converged(self) -> Array:
        return self.status == Status.OK

    @property
    def integrator(self) -> MALT:
        """The tuned kernel, which `simulate` can run."""
        return self.state.kernel.to_malt()

    def __getitem__(self, index: Any) -> "Posterior":
        if not np.ndim(self.status):
            raise TypeError("Only a batch of posteriors has entries; did you mean `.draws[...]`?")
        return jax.tree.map(lambda leaf: leaf[index], self)

    def __repr__(self) -> str:
        shape = np.shape(self.potentials)
        if isinstance(self.status, jax.core.Tracer) or len(shape) != 2:
            return f"Posterior({' x '.join(map(str, shape))} draws)"
        return f"{self.summary()}\n{shape[0]} chains x {shape[1]} draws. {self.message}"

    def _repr_html_(self) -> str | None:
        table, _, footer = repr(self).rpartition("\n")
        return f"{self.summary()._repr_html_()}<p>{html.escape(footer)}</p>" if table else None

    def to_arviz(
        self,
        *,
        dims: Mapping[str, Sequence[str]] | None = None,
        coords: Mapping[str, Any] | None = None,
    ) -> Any:
        """An `xarray.DataTree` for ArviZ. It needs the `arviz` extra.

        Args:
            dims: For a parameter, its axes' names. A NumPyro model's plates give them by default.
            coords: For an axis, its labels.
        """
        if np.ndim(self.status):
            raise ValueError("This is a batch of posteriors: use posterior[i].to_arviz().")
        statistics = {
            "lp": -np.asarray(self.potentials),
            "diverging": np.asarray(self.divergences) > 0,
            "acceptance_rate": np.asarray(self.acceptance_rate)[:, None],
            "step_size": np.asarray(self.integrator.step_size),
        }
        return to_arviz(self.draws, statistics, dict(self.axis_names, **(dims or {})), coords or {})

    def summary(self, names: Names = None) -> Summary:
        """A table of mean, sd, quantiles, MCSE, ESS and R-hat for each parameter.

        Args:
            names: Such as `["mu", "w[3]"]`; `"w"` gives all of its entries. Named parameters are
                printed in full. By default a long table shows the first entries of each array.
        """
        if np.ndim(self.status):
            raise ValueError("This is a batch of posteriors: use posterior[i].summary().")
        return Summary.from_diagnostics(self.diagnostics, names)

    @property
    def message(self) -> str:
        """A description of `status`: the failed checks, their parameters and a remedy."""
        if self.status == Status.OK:
            return "Converged."
        if self.status == Status.NOT_CONVERGED:
            return (
                f"Not converged after {int(self.num_steps):,} gradients per chain. "
                f"{self._describe_failed_checks()}"
            )
        if self.status == Status.BAD_START:
            chains = np.flatnonzero(np.asarray(self.failed_at) != NO_FAILURE_STEP)
            return (
                "The position, the potential or its gradient is not finite at the start of chains "
                f"{format_truncated_list(chains)}. Start inside the support (and strictly inside "
                "any constraints), and check the data for NaN."
            )
        if self.status == Status.DIVERGED:
            return (
                "The chains diverged to infinity, so the density cannot be normalised. Either the "
                "sign is reversed (a log density needs lj.LogDensity, not lj.Potential), or a "
                "parameter lacks a prior or constraints=."
            )
        return (
            "Rounding error invalidates the accept step: the potential is too large, or a "
            "parameter's standard deviation is too small relative to its value. Drop constant "
            f"terms, centre the parameters, or {USE_FLOAT64}."
        )

    def check(self) -> "Posterior":
        """Return this posterior, with a `ConvergenceWarning` if it did not converge.

        Raises:
            DivergenceError: If the chains diverged.
            ValueError: If there was no finite start, or rounding invalidated the accept step.
        """
        status = np.asarray(self.status)
        if not status.any():
            return self
        has_failed = (status != Status.OK) & (status != Status.NOT_CONVERGED)
        indices = np.argwhere(has_failed if has_failed.any() else status)
        first_entry = self[tuple(indices[0])] if status.ndim else self
        message = first_entry.message
        if status.ndim:
            entries = format_truncated_list([",".join(map(str, index)) for index in indices])
            message = f"In entries {entries} of the batch. The first: {message}"
        if first_entry.status == Status.DIVERGED:
            raise DivergenceError(message, step=int(first_entry.num_steps), run=self)
        if has_failed.any():
            raise ValueError(message)
        warn_not_converged(message, stacklevel=3)
        return self

    def _describe_failed_checks(self) -> str:
        names = Structure.of(self.state.position, batch_axes=1).names()
        verdict = jax.device_get(self.verdict)
        return " ".join(describe_failed_checks(verdict, names, self.free_structure.names()))
