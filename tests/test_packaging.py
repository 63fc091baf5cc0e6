"""Installing outside the checkout, with no extras. It needs uv, git and a package index."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
needs_uv = pytest.mark.skipif(not shutil.which("uv"), reason="uv is not installed")

LIGHT_IMPORT = """
import sys, jax
before = {name.partition(".")[0] for name in sys.modules}
import langevin_jax
added = {name.partition(".")[0] for name in sys.modules} - before - sys.stdlib_module_names
assert added == {"langevin_jax"}, added
jax.config.update("jax_num_cpu_devices", 3)  # refused once a back end has started
assert jax.device_count("cpu") == 3
"""

MISSING_EXTRAS = """
import numpy as np, langevin_jax as lj
from langevin_jax.inference.sampling.export import to_arviz
draws, target = np.zeros((2, 2)), lj.Potential(abs)
for call in (
    lambda: lj.from_numpyro(print),
    lambda: to_arviz(draws, {}, {}, {}),
    lambda: lj.interop.as_blackjax(target, lj.ula(0.1)),
    lambda: lj.plots.marginals(draws),
):
    try:
        call()
    except ImportError as error:
        print(error)
"""


def run(*command, folder):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def outside(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outside")
    run("uv", "venv", "--python", sys.executable, folder=folder)
    return folder


def wheel(folder):
    run("uv", "build", "--wheel", "--out-dir", folder, ROOT, folder=folder)
    return next(folder.glob("*.whl")).as_uri()


def git_url(folder):
    """Of a new repository, so that it holds the working tree and not the last commit."""
    repository = folder / "repository"
    run("git", "init", "--bare", repository, folder=folder)
    git = ("git", "--git-dir", repository, "--work-tree", ROOT)
    run(*git, "add", "--all", folder=ROOT)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.org")
    run(*git, *author, "commit", "--no-gpg-sign", "--no-verify", "-m", "All", folder=ROOT)
    return f"git+{repository.as_uri()}"


@needs_uv
@pytest.mark.parametrize("source", [wheel, git_url])
def test_a_bare_install_samples_and_names_missing_extras(source, outside):
    python = outside / ".venv" / "bin" / "python"
    install = ("uv", "pip", "install", "--python", python, "--reinstall-package", "langevin_jax")
    run(*install, f"langevin_jax @ {source(outside)}", folder=outside)
    assert "Converged." in run(python, "-m", "langevin_jax", folder=outside)
    errors = run(python, "-c", MISSING_EXTRAS, folder=outside)
    assert re.findall(r"`(\w+)` extra", errors) == ["numpyro", "arviz", "blackjax", "plots"]


def test_importing_starts_no_back_end_and_no_other_package():
    run(sys.executable, "-c", LIGHT_IMPORT, folder=ROOT)


def test_every_extra_that_an_error_names_exists():
    source = "".join(path.read_text() for path in ROOT.glob("langevin_jax/**/*.py"))
    named = set(re.findall(r'import_extra\("[\w.]+", "(\w+)"\)', source))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert {"plots"} < named <= project["optional-dependencies"].keys()
