"""The one place where the error tools call the engine."""

import dataclasses
from typing import Any

from jax import Array

from langevin_jax.core.errors import Interrupted, is_eager
from langevin_jax.core.integrator import Integrator
from langevin_jax.core.target import Target, validate_precision, validate_target
from langevin_jax.core.tracing import trace_target
from langevin_jax.engine.backends.selection import validate_backend_name
from langevin_jax.engine.run import Run
from langevin_jax.engine.sharding import ONE_DEVICE, Devices
from langevin_jax.engine.simulate import simulate
from langevin_jax.engine.start import Chains, RunState, get_devices, get_structure, parse_start


@dataclasses.dataclass(frozen=True)
class Launcher:
    """A target, and the options that every run of one call shares."""

    target: Target
    precision: str
    mesh: Any = None
    backend: str = "auto"

    @classmethod
    def of(
        cls,
        caller: str,
        target: Target,
        precision: str,
        mesh: Any,
        start: Any,
        backend: str = "auto",
    ) -> "Launcher":
        """The target is traced here, once for all runs from `start`."""
        if validate_target(target).is_time_dependent:
            raise ValueError(
                f"{caller} is about one fixed drift, but a {type(target).__name__} changes from "
                "step to step. Use the full, fixed target."
            )
        validate_backend_name(backend)
        mesh = get_devices(mesh, start).mesh
        position = get_structure(parse_start(start, None)[0]).abstract()
        target = trace_target(target, position, precision=validate_precision(precision))
        return cls(ONE_DEVICE.put_on_devices(target), precision, mesh, backend)

    def place(self, start: Any) -> Any:
        """Types that name a mesh's axes would forbid taking single chains out of the start."""
        if self.mesh is None or not isinstance(start, Chains | RunState) or not is_eager():
            return start
        return Devices(self.mesh).put_on_devices(start, parse_start(start, None)[1])

    def run(
        self, key: Array | None, integrator: Integrator, start: Any, num_steps: int, **options: Any
    ) -> Run:
        options |= {"precision": self.precision, "mesh": self.mesh, "backend": self.backend}
        try:
            return simulate(key, self.target, integrator, start, num_steps, **options)
        except Interrupted:  # One inner run is not the work of the user's call.
            raise KeyboardInterrupt from None
