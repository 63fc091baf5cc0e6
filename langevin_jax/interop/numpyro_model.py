"""A NumPyro model as a target."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from langevin_jax.core.errors import is_concrete
from langevin_jax.core.extras import import_extra
from langevin_jax.core.pytree import Data, PyTree, is_numeric, pytree_dataclass, static
from langevin_jax.core.target import AxisNames, Target
from langevin_jax.core.traced_function import TracedFunction, trace_function
from langevin_jax.core.traced_target import TracedTarget
from langevin_jax.core.user_data import parse_data

_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


def _sites() -> Any:
    import_extra("numpyro", "numpyro")
    from langevin_jax.interop import numpyro_sites

    return numpyro_sites


@pytree_dataclass
class NumPyroModel(Target):
    """What `from_numpyro` makes. A position is a dict of the latent sites' constrained values.

    Attributes:
        call: The model, its arguments and its keyword arguments.
        supports: Of each latent site; None where it depends on data or on other sites.
        scanned: The latent sites that are in a `scan`.
        imputed: The latent sites that `obs_mask` creates.
    """

    call: Data
    supports: dict[str, Any]
    scanned: tuple[str, ...] = static()
    imputed: tuple[str, ...] = static()
    deterministic: tuple[str, ...] = static()
    plates: AxisNames = static()
    has_constraints: bool = static()

    def __repr__(self) -> str:
        return f"NumPyroModel({', '.join(self.supports)})"

    @property
    def is_constrained(self) -> bool:
        return self.has_constraints

    @property
    def axis_names(self) -> AxisNames:
        return self.plates

    def trace_functions(self, position: PyTree, arguments: tuple[PyTree, ...]) -> Target:
        return TracedTarget.of(self, position, arguments, forwards_attributes=False)

    def potential(self, position: PyTree) -> Array:
        return -_sites().log_joint(self.call, self._checked(position), self.imputed)

    def derived(self, position: PyTree) -> dict[str, Array]:
        sites = _sites().trace_at(self.call, position) if self.deterministic else {}
        return {name: sites[name]["value"] for name in self.deterministic}

    def constrain(self, free: PyTree) -> tuple[PyTree, ArrayLike]:
        def convert(bijection: Any, given: Array) -> tuple[Array, Any]:
            value = bijection(given).astype(given.dtype)
            return value, (value, jnp.sum(bijection.log_abs_det_jacobian(given, value)))

        found = self._map_sites(convert, free)
        log_jacobian = sum(jnp.sum(terms) for _, terms in found.values())
        return {name: value for name, (value, _) in found.items()}, log_jacobian

    def unconstrain(self, position: PyTree) -> PyTree:
        def convert(bijection: Any, value: Array) -> tuple[Array, Any]:
            free = bijection.inv(value).astype(value.dtype)
            # NumPyro's inverses clip or project, which would move a bad start without a word.
            gap = jnp.abs(bijection(free) - value).max(initial=0)
            return value, jnp.where(gap <= 1e-3 * (1 + jnp.abs(value).max(initial=0)), free, np.nan)

        return self._map_sites(convert, self._checked(position))

    def _map_sites(self, convert: Callable[..., Any], inputs: PyTree) -> dict[str, Any]:
        sites = _sites()
        if any(support is None for support in self.supports.values()):
            return sites.through_supports(self.call, self.scanned, inputs, convert)
        return {
            name: convert(sites.biject_to(support), inputs[name])[1]
            for name, support in self.supports.items()
        }

    def _checked(self, position: PyTree) -> PyTree:
        if not isinstance(position, dict) or position.keys() != self.supports.keys():
            got = sorted(position) if isinstance(position, dict) else "no dict"
            raise ValueError(
                f"A position must be a dict of the model's latent sites, {sorted(self.supports)}, "
                f"but this one has {got}."
            )
        return position


def from_numpyro(
    model: Callable[..., Any],
    args: tuple[Any, ...] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    deterministic: bool = True,
) -> tuple[NumPyroModel, dict[str, Array]]:
    """A NumPyro model's posterior as a target, and a start for it. It needs the `numpyro` extra.

    The start is the origin of each latent site's unconstrained coordinates. `param` sites keep
    their initial values, as in NumPyro's own MCMC.

    Args:
        model: Its latent sites must be continuous.
        args: Arrays and floats are traced, so new data of the same shape compiles nothing.
            Integers are compiled in, so they can be the sizes of plates.
        kwargs: Likewise.
        deterministic: Whether `sample` returns the deterministic sites among the draws.

    >>> import numpyro, numpyro.distributions as dist
    >>> def model(y):
    ...     numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.Gamma(2, 1))), obs=y)
    >>> target, start = from_numpyro(model, (np.array([3, 5, 4]),))
    >>> target, float(start["rate"])
    (NumPyroModel(rate), 1.0)
    """
    _sites()
    if not callable(model):
        raise TypeError(f"model must be a function, not {model!r}.")
    if not isinstance(args, tuple | list):
        raise TypeError("args must be a tuple of the model's arguments; write one as (data,).")
    named = {"args": tuple(args), "kwargs": dict(kwargs or {})}
    arguments = jax.tree.map_with_path(_read_argument, named)
    args = tuple(parse_data(x, f"args[{index}]") for index, x in enumerate(arguments["args"]))
    kwargs = parse_data(arguments["kwargs"], "kwargs")
    target, start, has_negative_scale = _create_target(
        Data.of((model, args, kwargs)), deterministic
    )
    if is_concrete(has_negative_scale) and has_negative_scale:
        # NumPyro derives the support from the sign of the scale only if that is concrete.
        bound_model = functools.partial(model, *args, **kwargs)
        target, start, _ = _create_target(Data.of((bound_model, (), {})), deterministic)
    return target, start


def _create_target(call: Data, deterministic: bool) -> tuple[NumPyroModel, dict[str, Array], Array]:
    try:
        inspect = functools.partial(_inspect, deterministic=bool(deterministic))
        target, *results = _call_compiled(trace_function(Partial(inspect, call), 0.0), 0.0)
    except _NEEDS_VALUES as error:
        raise TypeError(
            "The model needs the value of an array or a float in Python or NumPy, but its data and "
            "latent sites are traced. Pass sizes as integers, use jax.numpy, or compile that "
            "argument in with functools.partial(model, name=value)."
        ) from error
    return dataclasses.replace(target, call=call), *results


def _read_argument(path: tuple[Any, ...], leaf: Any) -> Any:
    where = path[0].key + jax.tree_util.keystr(path[1:])
    if hasattr(leaf, "columns"):
        raise TypeError(
            f"{where} is a data frame, which cannot be traced. Pass frame.to_numpy(), or its "
            "columns as dict(frame)."
        )
    is_foreign = hasattr(leaf, "__array__") and not isinstance(leaf, Array)
    if is_foreign and np.asarray(leaf).dtype.kind in "OSUMm":
        raise TypeError(
            f"{where} holds {np.asarray(leaf).dtype} values, which cannot be traced. Encode them "
            "as numbers, or compile them in with functools.partial(model, name=value)."
        )
    return int(leaf) if isinstance(leaf, np.integer) else leaf


_call_compiled = jax.jit(TracedFunction.__call__)


def _inspect(call: Data, origin: Array, deterministic: bool) -> tuple[Any, dict[str, Array], Array]:
    """The target without its call, the start, and the result of `has_negative_traced_scale`.

    `origin` makes every latent value a tracer.
    """
    numpyro = _sites()

    def centre(site: dict[str, Any], _: None) -> tuple[Array, Any]:
        bijection = numpyro.bijection_of(site)
        free = jnp.full(bijection.inverse_shape(numpyro.shape_of(site)), origin, float)
        # A `scan` stacks `origin` too, and keeps a None in the structure of the note.
        imputed_marker = origin if numpyro.is_imputing() else None
        return bijection(free).astype(float), (free, origin, imputed_marker)

    sites, notes = numpyro.visit(call, centre, {})
    free = {name: zeros for name, (zeros, _, _) in notes.items()}
    numpyro.refuse_subsampling(sites)
    if not free:
        raise ValueError("The model has no latent sites, so there is nothing to sample.")
    derived = [name for name in sites if deterministic and sites[name]["type"] == "deterministic"]
    supports = {name: sites[name]["fn"].support for name in free}
    arrays = [name for name in (*free, *derived) if is_numeric(sites[name]["value"])]
    target = NumPyroModel(
        Data.of(None),
        {name: support if is_concrete(support) else None for name, support in supports.items()},
        tuple(name for name, (_, number, _) in notes.items() if number.ndim),
        tuple(name for name, (_, _, marker) in notes.items() if marker is not None),
        tuple(derived),
        tuple((name, numpyro.plates_of(sites[name])) for name in arrays),
        not all(map(numpyro.is_unconstrained, supports.values())),
    )
    start = dataclasses.replace(target, call=call).constrain(free)[0]
    return target, start, numpyro.has_negative_traced_scale(sites)
