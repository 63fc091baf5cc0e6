"""Importing optional dependencies."""

import importlib
from typing import Any


def import_extra(module: str, extra: str) -> Any:
    """Import `module`, or raise an `ImportError` that names the `extra` that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # `module` is installed, but one of its dependencies is not.
        raise ImportError(
            f"This needs {error.name}, which comes with langevin_jax's `{extra}` extra. In a clone "
            f'of the project, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error
