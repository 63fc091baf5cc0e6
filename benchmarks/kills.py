"""Kill `simulate` and `sample` 20 times each, and resume them: python -m benchmarks.kills

Each call saves every few steps, so most kills fall within a save. Each child process resumes from
the previous one's checkpoint. A copy of that checkpoint is run to its end, and compared bit for bit
with an uninterrupted call.
"""

import multiprocessing
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import xarray

import langevin_jax as lj
from benchmarks.harness import write_report

DOUBLE_WELL = lj.Potential(lambda x: jnp.sum((x**2 - 1) ** 2))
INTEGRATOR = lj.baoab(optax.linear_schedule(0.1, 0.02, 1000))
START = np.zeros(4, np.float32)
KILL_COUNT = 20
SAVES_BEFORE_KILL = 5

type Call = Callable[[Path, float], list[Any]]
"""Takes a directory and the seconds between saves, and returns all arrays of the result."""


class Outcome(NamedTuple):
    step: int
    was_saving: bool
    is_identical: bool


# Saves fall at the ends of chunks.
@mock.patch("langevin_jax.engine.planning.step_plan.MAX_CHUNK_SEGMENTS", 1)
def run_simulate(directory: Path, interval_seconds: float) -> list[Any]:
    run = lj.simulate(
        jax.random.key(0),
        DOUBLE_WELL,
        INTEGRATOR,
        START,
        1000,
        num_chains=64,
        record_every=6,
        trackers={"average": lj.TimeAverage(), "draws": lj.Draws()},
        checkpoint=lj.Checkpoint(directory / "saves", interval_seconds),
        stream_to=directory / "draws.zarr",
    )
    return [*jax.tree.leaves(run), _read_store(directory)]


def run_sample(directory: Path, interval_seconds: float, backend: str = "auto") -> list[Any]:
    """Saves fall at the ends of slices, which are short only in a call that is to be killed."""
    max_slice_steps = 2**30 if interval_seconds else 8
    with mock.patch.multiple(
        "langevin_jax.engine.io.progress",
        FIRST_SLICE_STEPS=max_slice_steps,
        MAX_SLICE_STEPS=max_slice_steps,
    ):
        posterior = lj.sample(
            jax.random.key(0),
            DOUBLE_WELL,
            START,
            checkpoint=lj.Checkpoint(directory / "saves", interval_seconds),
            stream_to=directory / "draws.zarr",
            backend=backend,
        )
    return [*jax.tree.leaves(posterior), _read_store(directory)]


def kill_and_resume(call: Call, directory: Path, kill_count: int) -> list[Outcome]:
    expected, outcomes = call(directory / "uninterrupted", 600), []
    context, killed_directory = multiprocessing.get_context("forkserver"), directory / "killed"
    context.set_forkserver_preload(["benchmarks.kills", "orbax.checkpoint", "zarr"])
    generator = np.random.default_rng(0)
    for index in range(kill_count):
        seen_saves = _list_saves(killed_directory)
        child = context.Process(target=call, args=(killed_directory, 0))
        child.start()
        # The first child is killed in its first save, and the others after several saves.
        required_count = len(seen_saves) + (SAVES_BEFORE_KILL if index else 1)
        while child.is_alive() and len(seen_saves) < required_count:
            seen_saves |= _list_saves(killed_directory)
            time.sleep(0.002)
        time.sleep(generator.uniform(0, 0.3) if index else 0)
        assert child.is_alive(), "The call ended before it could be killed."
        child.kill()
        child.join()
        saves = _list_saves(killed_directory)
        was_saving = len(saves) > 1 or any("tmp" in name for name in saves)
        copy = shutil.copytree(killed_directory, directory / str(index))
        step = _get_saved_step(copy)
        pairs = zip(call(copy, 600), expected, strict=True)
        is_identical = all(np.array_equal(*pair, equal_nan=True) for pair in pairs)
        outcomes.append(Outcome(step, was_saving, is_identical))
    return outcomes


def _read_store(directory: Path) -> np.ndarray:
    return xarray.open_zarr(directory / "draws.zarr")["x"].to_numpy()


def _list_saves(directory: Path) -> set[str]:
    return {path.name for path in directory.glob("saves/langevin_jax_*")}


def _get_saved_step(directory: Path) -> int:
    try:
        return lj.checkpoints.load(directory / "saves", START).step
    except lj.CheckpointError:
        return 0


def main() -> None:
    report = {}
    for name, call in {"simulate": run_simulate, "sample": run_sample}.items():
        with tempfile.TemporaryDirectory() as directory:
            outcomes = kill_and_resume(call, Path(directory), KILL_COUNT)
        print(*outcomes, sep="\n")
        identical_count = sum(outcome.is_identical for outcome in outcomes)
        print(
            f"{name}: {identical_count} of {KILL_COUNT} equal the uninterrupted call bit for bit."
        )
        report[name] = [outcome._asdict() for outcome in outcomes]
    write_report("kills", report)


if __name__ == "__main__":
    main()
