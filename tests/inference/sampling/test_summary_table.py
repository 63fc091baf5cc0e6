import numpy as np
import pytest

from langevin_jax.diagnostics import diagnose
from langevin_jax.inference.sampling.summary import Summary


def test_summary_escapes_names_and_truncates_long_tables():
    rng = np.random.default_rng(0)
    diagnostics = diagnose({"<b>": rng.normal(size=(4, 50, 100)), "tau": rng.normal(size=(4, 50))})
    summary = Summary.from_diagnostics(diagnostics)
    assert "<b>" not in summary._repr_html_()
    assert "&lt;b&gt;[58]" in summary._repr_html_()
    *_, ellipsis_row, last_row = lines = str(summary).splitlines()
    assert (len(lines), ellipsis_row.split()[0], last_row.split()[0]) == (62, "(41", "tau")
    assert summary["mean"].shape == (101,)
    assert len(str(Summary.from_diagnostics(diagnostics, "<b>")).splitlines()) == 101
    assert Summary.from_diagnostics(diagnostics, ["tau", "<b>[7]"])["sd"].tolist() == [
        diagnostics.sd["tau"],
        diagnostics.sd["<b>"][7],
    ]
    with pytest.raises(ValueError, match="no 'mu' among"):
        Summary.from_diagnostics(diagnostics, "mu")
