"""Finding axes to draw on."""

import math
from typing import Any

import numpy as np

from langevin_jax.core.extras import import_extra


def panels(axes: Any, count: int, columns: int, size: tuple[float, float]) -> np.ndarray:
    """A flat array of `count` axes: the user's, or those of a new figure, each `size` inches."""
    if axes is None:
        pyplot = import_extra("matplotlib.pyplot", "plots")
        columns = min(columns, count)
        rows = math.ceil(count / columns)
        figure = pyplot.figure(figsize=(columns * size[0], rows * size[1]), layout="constrained")
        axes = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
        for panel in axes:
            panel.spines[["top", "right"]].set_visible(False)
    flat = np.ravel(np.array(axes, object))
    if len(flat) != count:
        raise ValueError(f"This plot needs {count} axes, but was given {len(flat)}.")
    return flat


def one_panel(axes: Any) -> Any:
    return panels(axes, 1, 1, (5.5, 3.6))[0]
