"""Plots of how a run, or a law, changes with time."""

from typing import Any

import numpy as np
from jax.typing import ArrayLike

from langevin_jax.core.pytree import PyTree
from langevin_jax.engine.run import Run
from langevin_jax.flows.grid import Grid
from langevin_jax.inference.sampling.summary import Names
from langevin_jax.plots.panels import one_panel, panels
from langevin_jax.plots.series import named_series

MOST_CURVES = 20
MOST_PANELS = 24
MOST_PARTICLES = 400


def tracked(run: Run, values: PyTree, names: Names = None, *, axes: Any = None) -> Any:
    """Tracked statistics against the step count, one curve for each entry.

    Args:
        run: From `simulate`, with `record_every`.
        values: Any part of `run.tracked` whose arrays are (record, ...), such as
            `run.tracked["moments"].variance`, or a dict of several.
        names: The entries to show, as for `marginals`.
        axes: One.
    """
    steps, series = np.asarray(run.steps), named_series(values, 1, names, MOST_CURVES)
    if any(curve.shape != steps.shape for curve in series.values()):
        raise ValueError(f"Every array must be (record, ...), for the run's {len(steps)} records.")
    axes = one_panel(axes)
    for name, curve in series.items():
        axes.plot(steps, curve, marker="." if len(steps) < 20 else None, label=name)
    axes.set_xlabel("step")
    axes.legend(fontsize="small", ncols=1 + len(series) // 7)
    return axes


def density(
    grid: Grid,
    densities: ArrayLike,
    particles: ArrayLike | None = None,
    *,
    times: ArrayLike | None = None,
    axes: Any = None,
) -> np.ndarray:
    """A panel for each record of a density in 1-D or 2-D, with particles on it.

    In 1-D the particles are a histogram. In 2-D the first 400 are dots, and each panel has its own
    colour scale.

    Args:
        grid: The densities' grid.
        densities: Of shape (record, *grid.shape), as from `lj.flows.fokker_planck`, or just one.
        particles: Of shape (chain, record, dimension), as from `lj.Draws()`. With one density
            they need no record axis.
        times: For the panels' titles.
        axes: One for each record.
    """
    values = np.asarray(densities)
    if values.shape == grid.shape:
        values, times = values[None], None if times is None else np.ravel(times)
        if particles is not None and np.ndim(particles) < 3:
            particles = np.expand_dims(particles, 1)
    if grid.dimension > 2:
        raise ValueError("Only 1-D and 2-D grids can be drawn; take a grid.marginal first.")
    if values.shape[1:] != grid.shape or len(values) > MOST_PANELS:
        raise ValueError(
            f"densities must be up to {MOST_PANELS} records of shape {grid.shape}, "
            f"not {values.shape}."
        )
    count, is_line = len(values), grid.dimension == 1
    points = None if particles is None else np.atleast_3d(np.asarray(particles))
    if points is not None and points.shape[1:] != (count, grid.dimension):
        raise ValueError(f"particles must be (chain, {count}, {grid.dimension}): {points.shape}.")
    if times is not None and np.shape(times) != (count,):
        raise ValueError(f"times must have one value for each of the {count} densities.")
    axes = panels(axes, count, 4, (2.7, 2.2 if is_line else 2.7))
    for index, panel in enumerate(axes):
        draw = _curve if is_line else _image
        draw(panel, grid, values[index], None if points is None else points[:, index])
        if times is not None:
            panel.set_title(f"t = {np.asarray(times)[index]:.3g}", fontsize="medium")
    return axes


def _curve(panel: Any, grid: Grid, values: np.ndarray, points: np.ndarray | None) -> None:
    if points is not None:
        counts, edges = np.histogram(points, 64, (grid.lower[0], grid.upper[0]))
        panel.stairs(counts / np.diff(edges) / len(points), edges, fill=True, alpha=0.4)
    panel.plot(np.asarray(grid.axes[0]), values, "k", linewidth=1.2)
    panel.set_xlim(grid.lower[0], grid.upper[0])


def _image(panel: Any, grid: Grid, values: np.ndarray, points: np.ndarray | None) -> None:
    extent = np.transpose([grid.lower, grid.upper]).ravel()
    style = {"cmap": "Blues", "interpolation": "bicubic", "aspect": "auto", "vmin": 0}
    panel.imshow(values.T, origin="lower", extent=extent, **style)
    if points is not None:
        panel.scatter(*points[:MOST_PARTICLES].T, 3, "tab:orange", linewidths=0)
    panel.set(xlim=extent[:2], ylim=extent[2:])
