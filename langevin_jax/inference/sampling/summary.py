"""The summary table of a posterior."""

import dataclasses
import html
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from langevin_jax.core.errors import format_truncated_list
from langevin_jax.core.structure import Structure
from langevin_jax.diagnostics import Diagnostics

COLUMNS = {
    "mean": "mean",
    "sd": "sd",
    "5%": "quantile_5",
    "50%": "median",
    "95%": "quantile_95",
    "mcse": "mcse_mean",
    "ess_bulk": "ess_bulk",
    "ess_tail": "ess_tail",
    "r_hat": "rhat",
}
"""The title of each column, and its field of `Diagnostics`."""
MAX_ROWS = 60

Names = str | Sequence[str] | None


def find_name_indices(available: Sequence[str], names: Names) -> list[int]:
    """Return the indices of `names` in `available`. `w` matches all its entries, such as `w[3]`."""
    if names is None:
        return list(range(len(available)))
    indices = []
    for name in [names] if isinstance(names, str) else names:
        prefixes = (f"{name}[", f"{name}.")
        matches = [i for i, key in enumerate(available) if key == name or key.startswith(prefixes)]
        if not matches:
            raise ValueError(f"There is no {name!r} among {format_truncated_list(available, 20)}.")
        indices += matches
    return indices


def is_constant(mean: Any, sd: Any) -> Any:
    """Return whether draws with this `mean` and `sd` differ only by rounding error."""
    return sd <= 4 * np.finfo(sd.dtype).eps * abs(mean)


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """A printable table. `summary["mean"]` is a column, in the order of `names`.

    `pandas.DataFrame(summary.columns, summary.names)` converts it to a data frame.
    """

    names: list[str]
    columns: dict[str, np.ndarray]
    max_rows: int = MAX_ROWS

    @classmethod
    def from_diagnostics(cls, diagnostics: Diagnostics, names: Names = None) -> "Summary":
        available = Structure.of(diagnostics.mean).names()
        indices = find_name_indices(available, names)
        columns = {
            title: np.concatenate(jax.tree.leaves(getattr(diagnostics, field)), axis=None)[indices]
            for title, field in COLUMNS.items()
        }
        max_rows = MAX_ROWS if names is None else len(indices)
        return cls([available[index] for index in indices], columns, max_rows)

    def __getitem__(self, column: str) -> np.ndarray:
        return self.columns[column]

    def __repr__(self) -> str:
        rows = self._format_rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
            for row in rows
        )

    def _repr_html_(self) -> str:
        header, *rows = ([html.escape(cell) for cell in row] for row in self._format_rows())
        lines = ["".join(f"<th>{cell}</th>" for cell in header)]
        lines += [f"<th>{row[0]}</th>" + "".join(f"<td>{x}</td>" for x in row[1:]) for row in rows]
        return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"

    def _format_rows(self) -> list[list[str]]:
        """Truncate a long table within each array, so that scalar parameters stay visible."""
        groups = itertools.groupby(
            range(len(self.names)), lambda index: self.names[index].rsplit("[", 1)[0]
        )
        arrays = [list(indices) for _, indices in groups]
        feasible_limits = (
            limit
            for limit in range(self.max_rows, 0, -1)
            if sum(min(len(indices), limit) for indices in arrays) <= self.max_rows
        )
        rows_per_array, rows = next(feasible_limits, 1), [["", *COLUMNS]]
        for indices in arrays:
            rows += map(self._format_row, indices[:rows_per_array])
            if len(indices) > rows_per_array:
                rows.append([f"({len(indices) - rows_per_array:,} more)", *["..."] * len(COLUMNS)])
        return rows

    def _format_row(self, index: int) -> list[str]:
        mean, sd, *quantiles, mcse, ess_bulk, ess_tail, rhat = (
            column[index] for column in self.columns.values()
        )
        if is_constant(mean, sd):
            value = f"{mean:.6g}"
            return [self.names[index], value, "0", *[value] * 3, *["-"] * 4]
        # Three significant digits of `sd`, and the same decimals for the mean and the quantiles.
        decimals = 2 - int(np.floor(np.log10(sd))) if 0 < sd < np.inf else 2
        format_spec = f".{max(decimals, 0)}f" if -4 <= decimals <= 8 else ".6g"
        return [
            self.names[index],
            *(format(value, format_spec) for value in (mean, sd, *quantiles)),
            f"{mcse:.2g}",
            f"{ess_bulk:.0f}",
            f"{ess_tail:.0f}",
            f"{rhat:.3f}",
        ]
