"""Plots of error bounds and measured errors."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from langevin_jax.inference.certificates.certificate import Certificate
from langevin_jax.plots.panels import one_panel


def certificate(found: Certificate, *, axes: Any = None) -> Any:
    """The bound on KL over time, its terms, and the two published bounds that it improves on.

    Give `certify` a `record_every` to get curves. Terms that are zero throughout are left out.
    """
    times = np.asarray(found.times)
    if times.ndim != 1:
        raise ValueError("This is a batch of certificates; plot one at a time.")
    axes, marker = one_panel(axes), "o" if len(times) == 1 else None
    kind = "bound" if found.check().is_certificate else "estimate"
    axes.plot(times, found.kl_girsanov, ":", color="0.4", marker=marker, label="Girsanov")
    axes.plot(times, found.kl_mou, "--", color="0.4", marker=marker, label="Mou et al.")
    axes.plot(times, found.kl, "k", linewidth=2.5, marker=marker, label=f"best {kind}")
    for name, term in found.terms.items():
        if (is_shown := np.asarray(term) > 0).any():
            axes.plot(times, np.where(is_shown, term, np.nan), marker=marker, label=f"{name} term")
    axes.set(xlabel="time", ylabel=f"{kind} of KL(ULA, diffusion)", yscale="log")
    axes.legend(fontsize="small", ncols=2)
    return axes


def _labelled(curves: Any) -> Mapping[str, Any]:
    return curves if isinstance(curves, Mapping) else {"error": curves}


def error_against_step(
    step_sizes: ArrayLike,
    errors: Mapping[str, ArrayLike] | ArrayLike,
    standard_errors: Mapping[str, ArrayLike] | ArrayLike | None = None,
    *,
    axes: Any = None,
) -> Any:
    """Sizes of errors on logarithmic axes. The legend gives each curve's least-squares slope.

    Args:
        step_sizes: Two or more.
        errors: A value for each step size, or a dict of such curves. Signs are dropped.
        standard_errors: Error bars, likewise; a dict may leave out some curves.
        axes: One.
    """
    steps = np.asarray(step_sizes, float)
    curves = {label: np.abs(np.asarray(x, float)) for label, x in _labelled(errors).items()}
    spreads = {} if standard_errors is None else _labelled(standard_errors)
    if unknown := spreads.keys() - curves.keys():
        raise ValueError(f"standard_errors has {sorted(unknown)}, but errors has {list(curves)}.")
    if steps.ndim != 1 or not (steps > 0).all() or len(set(steps)) < 2:
        raise ValueError(f"step_sizes must be two or more positive numbers, not {step_sizes}.")
    if wrong := [label for label, values in curves.items() if values.shape != steps.shape]:
        raise ValueError(f"The errors of {wrong} must have one value for each step size.")
    axes = one_panel(axes)
    for label, values in curves.items():
        usable, bars = np.isfinite(values) & (values > 0), spreads.get(label)
        if usable.sum() > 1:
            slope = np.polyfit(np.log(steps[usable]), np.log(values[usable]), 1)[0]
            label = f"{label} (slope {slope:.2f})"
        axes.errorbar(steps, np.where(usable, values, np.nan), bars, fmt="o-", ms=4, label=label)
    axes.set(xlabel="step size", ylabel="error", xscale="log", yscale="log")
    axes.set_xticks(steps, [f"{step:.3g}" for step in steps])
    axes.set_xticks([], minor=True)
    axes.legend(fontsize="small")
    return axes
