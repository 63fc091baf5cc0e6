"""Every Python block of the README and the manual runs, in order, in one namespace a page."""

import importlib.util
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^( *)```(.*?)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def script_of(page):
    """The page's Python, with each line at its own number so that tracebacks point to it."""
    text, script = page.read_text(), ""
    for block in BLOCK.finditer(text):
        if block[2] == "python":
            script += "\n" * (text.count("\n", 0, block.start(3)) - script.count("\n")) + block[3]
    return script


@pytest.mark.parametrize("page", list(filter(script_of, PAGES)), ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    script = script_of(page)
    if "import pymc" in script:  # It turns on float64 for the whole process.
        subprocess.run([sys.executable, "-c", script], check=True)
    else:
        exec(compile(script, str(page), "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_block_escapes_and_commands_name_what_exists(page):
    text = page.read_text()
    for indent, language, _ in BLOCK.findall(text):
        assert (indent, language) in {("", "python"), ("", "sh"), ("", "text")}
    for module in re.findall(r"python -m ([\w.]*\w)(?![\w.]*[A-Z<])", text):
        assert importlib.util.find_spec(module), module
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for extras in re.findall(r'"\.\[([\w,]+)\]"', text):
        assert set(extras.split(",")) <= project["optional-dependencies"].keys()


def test_the_manual_builds_strictly(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)
    reference = (tmp_path / "api" / "index.html").read_text()
    for name in ("sample", "flows.fokker_planck", "integrators.ubu", "plots.pairs"):
        assert f'id="langevin_jax.{name}"' in reference
