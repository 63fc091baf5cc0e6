import pytest

from langevin_jax.core.extras import import_extra


def test_a_missing_package_names_its_extra():
    with pytest.raises(ImportError, match=r"needs absent_package.*\.\[plots\]"):
        import_extra("absent_package.part", "plots")


def test_a_broken_package_shows_its_own_error(tmp_path, monkeypatch):
    (tmp_path / "broken_package.py").write_text("import absent_package")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError, match="No module named 'absent_package'"):
        import_extra("broken_package", "plots")
