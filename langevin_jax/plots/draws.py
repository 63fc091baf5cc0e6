"""Plots of draws: a `Posterior`, or any pytree of arrays shaped (chain, draw, ...)."""

import itertools
from typing import Any

import numpy as np

from langevin_jax.inference.sampling.posterior import Posterior
from langevin_jax.inference.sampling.summary import Names
from langevin_jax.plots.panels import panels
from langevin_jax.plots.series import named_series

MOST_PANELS = 40
MOST_PAIRED = 10
MOST_POINTS = 2000


def _read(draws: Any, names: Names, most: int) -> dict[str, np.ndarray]:
    series = named_series(draws.draws if isinstance(draws, Posterior) else draws, 2, names, most)
    for name, values in series.items():
        if not np.isfinite(values).all():
            raise ValueError(f"Some draws of {name} are not finite; call check() on the result.")
    return series


def _histogram(panel: Any, values: np.ndarray) -> None:
    """A few far draws would squeeze the rest into one bin, so they count but are not shown."""
    ends = np.quantile(values, [0.001, 0.999])
    counts, edges = np.histogram(values, int(np.clip(values.size**0.5 / 2, 10, 60)), tuple(ends))
    panel.stairs(counts / np.diff(edges) / values.size, edges, fill=True, alpha=0.6)
    panel.set_yticks([])


def marginals(draws: Any, names: Names = None, *, axes: Any = None) -> np.ndarray:
    """A histogram for each entry, with its median and its 5% and 95% quantiles beneath.

    Args:
        draws: A `Posterior`, or a pytree of arrays shaped (chain, draw, ...).
        names: Such as `["mu", "w[3]"]`, as in the summary; `"w"` gives all of its entries.
        axes: One for each entry.
    """
    series = _read(draws, names, MOST_PANELS)
    axes = panels(axes, len(series), 4, (2.4, 1.8))
    for panel, (name, values) in zip(axes, series.items(), strict=True):
        _histogram(panel, values)
        ends = np.quantile(values, [0.05, 0.5, 0.95])
        panel.plot(ends, np.zeros(3), "k-o", markevery=[1], linewidth=2.5, clip_on=False)
        panel.set_title(name, fontsize="medium")
    return axes


def pairs(draws: Any, names: Names = None, *, axes: Any = None) -> np.ndarray:
    """A scatter plot of each pair, and histograms between. Arguments are as for `marginals`.

    A posterior's draws that followed a divergent trajectory are red. The axes are a square array.
    """
    series = _read(draws, names, MOST_PAIRED)
    labels, values, count = list(series), [x.ravel() for x in series.values()], len(series)
    axes = panels(axes, count**2, count, (1.9, 1.8)).reshape(count, count)
    shown = np.random.default_rng(0).permutation(values[0].size)[:MOST_POINTS]
    diverged = np.flatnonzero(draws.divergences if isinstance(draws, Posterior) else [])
    for row, column in itertools.product(range(count), repeat=2):
        panel, x, y = axes[row, column], values[column], values[row]
        if column > row:
            panel.set_axis_off()
            continue
        if column == row:
            _histogram(panel, x)
        else:
            panel.scatter(x[shown], y[shown], 5, alpha=0.25, linewidths=0)
            panel.scatter(x[diverged], y[diverged], 7, "tab:red", linewidths=0)
            panel.sharex(axes[column, column])
        panel.tick_params(labelbottom=row == count - 1, labelleft=column == 0)
        panel.set_xlabel(labels[column] if row == count - 1 else "")
        panel.set_ylabel(labels[row] if column == 0 and row else "")
    return axes


def traces(draws: Any, names: Names = None, *, num_chains: int = 4, axes: Any = None) -> np.ndarray:
    """The paths of the first `num_chains` chains, over a band that holds all the chains.

    Other arguments are as for `marginals`.
    """
    series = _read(draws, names, MOST_PANELS)
    axes = panels(axes, len(series), 2, (4.8, 1.8))
    for panel, (name, values) in zip(axes, series.items(), strict=True):
        panel.fill_between(range(values.shape[1]), values.min(0), values.max(0), color="0.9")
        panel.plot(values[:num_chains].T, linewidth=0.7)
        panel.set(xlabel="draw", ylabel=name)
        panel.margins(x=0)
    return axes
