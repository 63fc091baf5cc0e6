"""Writing draws to a Zarr store during a call, in the layout that xarray and ArviZ expect."""

import math
import os
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import jax
import numpy as np

from langevin_jax.core.errors import CheckpointError
from langevin_jax.core.extras import import_extra
from langevin_jax.core.pytree import PyTree
from langevin_jax.core.structure import format_leaf_name
from langevin_jax.engine.host_loop import Callback, HostState
from langevin_jax.engine.planning.layout import Layout

CHUNK_FILE_BYTES = 2**23
STORE_ID_ATTRIBUTE = "langevin_jax_call"
STATUS_ATTRIBUTE = "langevin_jax_status"
"""One of "running" (also after a kill), "complete", "interrupted" and "failed"."""
ERROR_ATTRIBUTE = "langevin_jax_error"


class DrawBatch(NamedTuple):
    """Consecutive draws for the store.

    Attributes:
        first_index: The store's index of the first draw.
        rows: Which entries of the second axis of `draws` to write.
        draws: Leaves (chain, row, ...). Chains beyond the run's count are padding.
    """

    first_index: int
    rows: np.ndarray
    draws: PyTree


class DrawSource(Protocol):
    """Reads draws from the host state of one kind of call."""

    def get_draw_template(self) -> PyTree:
        """The shapes and dtypes of one draw of one chain."""

    def get_draw_coordinate(self) -> np.ndarray:
        """A label for each draw."""

    def collect_new_draws(self) -> Iterable[DrawBatch]:
        """The draws that have changed since the previous call of this method."""

    def get_store_attributes(self) -> dict[str, Any]:
        """JSON values to add to the store's attributes when the call ends."""


class ZarrWriter(Callback):
    """Entering it opens or creates the store, and leaving it records how the call ended.

    Attributes:
        store_id: A random identifier for a new store, by which a checkpoint recognises it.
    """

    def __init__(self, path: Path, source: DrawSource, layout: Layout) -> None:
        self._zarr = import_extra("zarr", "streaming")
        self._path, self._source = path, source
        self._layout, self._devices = layout, layout.devices
        self._variables = _name_variables(source.get_draw_template())
        # The all-reduce is in float32, which holds 24 bits.
        words = self._devices.allreduce_max(*(secrets.randbits(24) for _ in range(4)))
        self.store_id = "".join(f"{int(word):06x}" for word in words)

    def exists(self) -> bool:
        return bool(self._devices.allreduce_max(self._path.exists())[0])

    def validate_new_path(self) -> None:
        if self.exists():
            raise FileExistsError(f"{self._path} exists. Remove it, or stream to another path.")

    def validate_store_id(self, expected: str | None) -> None:
        is_store = (self._path / ".zgroup").exists()
        if not is_store or self._open_group("r").attrs.get(STORE_ID_ATTRIBUTE) != expected:
            raise CheckpointError(
                f"{self._path} does not hold the draws from before the checkpoint. Pass the store "
                "that does as stream_to=, or restart with new directories for both."
            )
        self.store_id = str(expected)

    def __enter__(self) -> Self:
        is_new = not self.exists()
        if self._devices.host_index == 0:
            if is_new:
                self._create_store()
            else:
                self.validate_store_id(self.store_id)
                self._write_status("running", {})
        self._devices.wait_for_hosts()
        group = self._open_group("r+")
        self._arrays = {name: group[name] for name in self._variables}
        return self

    def __exit__(self, error_type: Any, error: BaseException | None, traceback: Any) -> None:
        attributes = self._source.get_store_attributes() if error is None else {}
        if error is None:
            status = "complete"
        elif isinstance(error, KeyboardInterrupt):
            status = "interrupted"
        else:
            status, attributes = "failed", {ERROR_ATTRIBUTE: f"{error_type.__name__}: {error}"}
        try:
            if self._devices.host_index == 0:
                self._write_status(status, attributes)
        except OSError:
            if error is None:  # Otherwise the call's own error is the one to report.
                raise
        if error is None:
            self._devices.wait_for_hosts()

    def after_advance(self, state: HostState) -> None:
        for batch in self._source.collect_new_draws():
            variables = _name_variables(batch.draws)
            # Hosts write in turn, since two of them may have chains in one file.
            for host in range(self._devices.host_count):
                if host == self._devices.host_index:
                    for name, array in self._arrays.items():
                        _write_shards(array, variables[name], batch)
                self._devices.wait_for_hosts()

    def _open_group(self, mode: str) -> Any:
        return self._zarr.open_group(self._path, mode=mode, use_consolidated=False)

    def _write_status(self, status: str, attributes: dict[str, Any]) -> None:
        group = self._open_group("r+")
        retained = {name: x for name, x in group.attrs.items() if name != ERROR_ATTRIBUTE}
        group.attrs.put(retained | attributes | {STATUS_ATTRIBUTE: status})
        self._zarr.consolidate_metadata(self._path)

    def _create_store(self) -> None:
        # It is renamed when complete, so that a kill leaves no store with missing arrays.
        temporary_path = self._path.with_name(f".{self._path.name}.{self.store_id}")
        attributes = {STORE_ID_ATTRIBUTE: self.store_id, STATUS_ATTRIBUTE: "running"}
        # Zarr format 2 has a standard for the consolidated metadata that xarray reads.
        group = self._zarr.open_group(
            temporary_path, mode="w-", zarr_format=2, attributes=attributes
        )

        def create_array(name: str, dimensions: list[str], **options: Any) -> Any:
            return group.create_array(name, attributes={"_ARRAY_DIMENSIONS": dimensions}, **options)

        coordinate = self._source.get_draw_coordinate()
        for name, draw in self._variables.items():
            create_array(
                name,
                ["chain", "draw", *(f"{name}_dim_{axis}" for axis in range(draw.ndim))],
                shape=(self._layout.num_chains, len(coordinate), *draw.shape),
                chunks=_choose_chunk_shape(draw, self._layout.per_device, len(coordinate)),
                dtype=draw.dtype,
                fill_value=np.nan if draw.dtype.kind == "f" else None,
                compressors=None,
            )
        labels = create_array(
            "draw", ["draw"], shape=coordinate.shape, dtype="int64", fill_value=None
        )
        labels[:] = coordinate
        self._zarr.consolidate_metadata(temporary_path)
        try:
            temporary_path.rename(self._path)
        except OSError as error:
            if not self._path.exists():
                raise
            raise FileExistsError(
                f"{self._path} was created by another run. Stream to another path."
            ) from error


def parse_store_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"stream_to must be a path, not {path!r}.")
    if "://" in str(path):
        raise ValueError(f"stream_to must be a file system path, not the URL {path}.")
    return Path(path).expanduser().resolve()


def _choose_chunk_shape(draw: Any, chains_per_device: int, num_draws: int) -> tuple[int, ...]:
    draw_shape = tuple(max(size, 1) for size in draw.shape)
    draws_per_file = max(1, CHUNK_FILE_BYTES // (draw.dtype.itemsize * math.prod(draw_shape)))
    chain_count = math.ceil(chains_per_device / math.ceil(chains_per_device / draws_per_file))
    return chain_count, min(max(1, draws_per_file // chain_count), num_draws), *draw_shape


def _write_shards(array: Any, values: Any, batch: DrawBatch) -> None:
    if not array.size:
        return
    draw_range = slice(batch.first_index, batch.first_index + len(batch.rows))
    for shard in values.addressable_shards:
        if shard.replica_id == 0:
            first_chain = shard.index[0].start or 0
            data = np.asarray(shard.data)[: max(array.shape[0] - first_chain, 0), batch.rows]
            array[first_chain : first_chain + len(data), draw_range] = data


def _name_variables(tree: PyTree) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    # A variable's name is a file name in the store.
    variables = {
        format_leaf_name(path).replace("/", ".").replace("\\", ".").lstrip("."): leaf
        for path, leaf in leaves
    }
    if len(variables) < len(leaves) or variables.keys() & {"chain", "draw", ""}:
        raise ValueError(
            "Streamed draws need distinct names other than 'chain' and 'draw', but they are "
            f"{[format_leaf_name(path) for path, _ in leaves]}. Rename them in the position or in "
            "the function of lj.Draws."
        )
    return variables
