"""Each notebook runs as it is, but for its install cell, and bears out what its text says."""

import importlib.metadata
import importlib.util
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pytest
from IPython.core.inputtransformer2 import TransformerManager
from nbclient import NotebookClient

FOLDER = Path(__file__).resolve().parent.parent / "notebooks"
NOTEBOOKS = {path.stem: nbformat.read(path, 4) for path in sorted(FOLDER.glob("*.ipynb"))}
CLAIMS = {
    "1_first_posterior": """
assert posterior.converged
assert accuracy > 0.9
""",
    "2_how_wrong_is_ula": """
girsanov, bound, exact = (np.array(curve) for curve in errors.values())
assert (exact < bound).all() and (bound < girsanov).all()
slopes = np.polyfit(np.log(step_sizes), np.log([girsanov, bound, exact]).T, 1)[0]
np.testing.assert_allclose(slopes, [1, 2, 2], atol=0.15)
assert abs(bias.value - (by_ula - truth)) < 4 * bias.error
assert abs(estimate.value - truth) < 4 * estimate.error < 4 * tolerance
""",
    "3_flows": """
assert (abs(mean - grid.mean(density)[-1]) < 4 * error).all()
assert all((np.diff(values) < 0).all() for values in kl.values())
assert kl["Gaussian"][-1] > 5 * kl["JKO"][-1] > 5 * kl["Fokker-Planck"][-1]
""",
    "4_inside_a_model": """
learned = -energy(moons, layers).mean() - np.log(grid.integrate(jnp.exp(-energies)))
best_gaussian = lj.flows.Gaussian.of(moons.mean(0), np.cov(moons.T)).log_density(moons).mean()
assert learned > best_gaussian + 1
left = {name: np.mean(end < 0) for name, end in ends.items()}
assert abs(left["annealed"] - 0.8) < 0.03 and abs(left["plain"] - 0.5) < 0.04
has_data = (abs(x) > 0.8) & (abs(x) < 1.9)
assert abs(curves.mean(0) - np.sin(2 * x))[has_data].max() < 0.2
assert curves.std(0)[0] > 5 * curves.std(0)[has_data].mean()
""",
    "5_a_million_chains": """
assert run.position.shape[0] > 10**6 and run.steps[-1] == 2 * num_steps
assert (abs(seen - ula) / error)[abs(x) < 4].max() < 4.5
assert (abs(seen - exact) / error).max() > 10
""",
}


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_runs_without_a_warning(name, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(FOLDER / f"{name}.ipynb", 4)
    notebook.cells.append(nbformat.v4.new_code_cell(CLAIMS[name]))
    NotebookClient(notebook, skip_cells_with_tag="install", timeout=600).execute(cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    printed = "".join(output.get("text", "") for output in outputs)
    assert not re.findall(r".*Warning.*", printed)


def install_cell():
    """The one cell that all the notebooks begin with."""
    (source,) = {notebook.cells[1].source for notebook in NOTEBOOKS.values()}
    return source


def test_no_output_is_committed_and_only_the_install_cell_is_skipped():
    for notebook in NOTEBOOKS.values():
        nbformat.validate(notebook)
        assert not any(cell.get("outputs") for cell in notebook.cells)
        tagged = [cell.source for cell in notebook.cells if cell.metadata.get("tags")]
        assert tagged == [install_cell()]


@pytest.mark.parametrize(
    ("source", "on_colab", "expected"),
    [
        ("", False, FOLDER.parent.as_uri()),
        ("", True, (FOLDER / "uploaded.whl").as_uri()),
        ("git+file:///clone", True, "git+file:///clone"),
    ],
)
def test_the_install_cell_always_names_a_source(source, on_colab, expected, monkeypatch):
    monkeypatch.chdir(FOLDER)
    if on_colab:
        files = SimpleNamespace(upload=lambda: {"uploaded.whl": b""})
        monkeypatch.setitem(sys.modules, "google.colab", SimpleNamespace(files=files))
    actual = run_install_cell(source, {"jax": "0.11.2"})
    assert actual == [f'pip install --quiet "langevin_jax[notebooks] @ {expected}"']


@pytest.mark.parametrize(
    ("versions", "expected"),
    [({"jax": "0.7.2"}, "jax"), ({"jax": "0.11.1", "jax_cuda12_plugin": "0.11.1"}, "jax[cuda12]")],
)
def test_the_install_cell_upgrades_jax_with_its_plugin(versions, expected):
    actual = run_install_cell("git+file:///clone", versions)
    assert actual[0] == f'pip install --quiet --upgrade "{expected}>=0.11.2"'


def run_install_cell(source, versions):
    """The commands that the cell runs in a new kernel with these package versions."""
    cell = install_cell().replace('SOURCE = ""', f"SOURCE = {source!r}")
    code, commands = TransformerManager().transform_cell(cell), []
    shell = SimpleNamespace(run_line_magic=lambda *words: commands.append(" ".join(words)))
    namespace = {"get_ipython": lambda: shell}
    packages = [SimpleNamespace(name=name, version=version) for name, version in versions.items()]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(importlib.util, "find_spec", lambda name: None)
        patch.setattr(importlib.metadata, "distributions", lambda: packages)
        patch.delitem(sys.modules, "jax")
        exec(code, namespace)
    return [command.format(**namespace) for command in commands]
