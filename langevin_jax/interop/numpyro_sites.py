"""Running a NumPyro model to learn about its sites. Importing this module imports NumPyro."""

import inspect
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
from jax import Array
from numpyro import handlers
from numpyro.distributions import ExpandedDistribution, MaskedDistribution, biject_to, constraints
from numpyro.distributions.transforms import AffineTransform
from numpyro.infer.util import log_density

from langevin_jax.core.pytree import Data

type Site = dict[str, Any]
type Values = dict[str, Array]

_NOTE = "langevin_jax note:"
_SCAN_ARGUMENTS = ["f", "init", "xs", "length", "reverse"]


def _seeded(call: Data) -> Callable[[], Any]:
    """The model on its data. A network inside it may ask for a key, to find its shapes."""
    model, args, kwargs = call.value
    return handlers.seed(lambda: model(*args, **kwargs), 0, hide_types=["sample", "control_flow"])


def is_latent(site: Site) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def is_imputing() -> bool:
    """Whether the current site was created by `numpyro.sample(..., obs_mask=...)`.

    NumPyro marks such a site only by its name, which any other site may have too.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is numpyro.sample.__code__ and frame.f_locals["obs_mask"] is not None:
            return True
        frame = frame.f_back
    return False


def has_negative_traced_scale(sites: dict[str, Site]) -> Array:
    """Whether an `AffineTransform` has a negative scale that NumPyro assumes to be positive."""
    distributions = [site["fn"] for site in sites.values() if site["type"] == "sample"]
    nodes = jax.tree.leaves(distributions, is_leaf=lambda x: isinstance(x, AffineTransform))
    scales = [node.scale for node in nodes if isinstance(node, AffineTransform)]
    return jnp.array([jnp.all(x < 0) for x in scales if isinstance(x, jax.core.Tracer)]).any()


def shape_of(site: Site) -> tuple[int, ...]:
    return site["fn"].shape(site["kwargs"]["sample_shape"])


def visit(
    call: Data,
    choose: Callable[[Site, Array | None], tuple[Array, Any]],
    lengths: dict[str, int],
) -> tuple[dict[str, Site], dict[str, Any]]:
    """The sites of one run, and a note for each latent one.

    `choose(site, step)` gives its value and note. The step is None unless `lengths` names the site
    as one in a `scan`.
    """

    def steps_of(site: Site) -> Array | None:
        """A `scan` gives a site one row of a substituted series, and so tells it the step."""
        if not is_latent(site) or site["name"] not in lengths:
            return None
        return jnp.arange(lengths[site["name"]]).reshape(-1, *[1] * len(shape_of(site)))

    def value_of(site: Site) -> Array | None:
        if not is_latent(site):
            return None
        step = site["value"].reshape(()) if site["name"] in lengths else None
        value, note = choose(site, step)
        # A site is the only way out of a `scan`.
        numpyro.deterministic(_NOTE + site["name"], (step, note))
        return value

    counted = handlers.substitute(_seeded(call), substitute_fn=steps_of)
    sites = handlers.trace(handlers.substitute(counted, substitute_fn=value_of)).get_trace()
    noted = {key.partition(_NOTE)[2]: sites.pop(key) for key in list(sites) if _NOTE in key}
    for name, site in sites.items():
        if is_latent(site) and name not in noted:
            raise ValueError(
                f"The latent site {name!r} is renamed from outside its scan, as by handlers.scope, "
                "so NumPyro cannot substitute its value. Move the scope into the scan's function."
            )
    return sites, {name: _in_running_order(*site["value"]) for name, site in noted.items()}


def _in_running_order(steps: Array | None, note: Any) -> Any:
    """Before NumPyro 0.23 a reversed `scan` stacks by position, but reads in iteration order."""
    if steps is None:
        return note
    return jax.tree.map(lambda x: jnp.where(steps[0] == 0, x, x[::-1]), note)


def _is_scan(message: Site) -> bool:
    """NumPyro does not document this message, so one of any other form is left to it."""
    if message["type"] != "control_flow":
        return False
    names = list(inspect.signature(message["fn"]).parameters)
    return names[: len(message["args"])] == _SCAN_ARGUMENTS


class _Given(handlers.substitute):
    """Hands a `scan` its latent values as inputs, a row a step.

    NumPyro would index each whole series at each step, which makes the gradient's cost grow as the
    square of the length. Gathering rows through `substitute` alone is linear, but up to six times
    slower than this.
    """

    def process_message(self, msg: Site) -> None:
        if not _is_scan(msg):
            return super().process_message(msg)
        step, first, inputs, length, reverse = msg["args"]
        length = len(jax.tree.leaves(inputs)[0]) if length is None else length
        series = {name: x for name, x in self.data.items() if jnp.shape(x)[:1] == (length,)}
        rows = {name: x[::-1] if reverse else x for name, x in series.items()}

        def given_step(carry: Any, both: tuple[Any, Values]) -> Any:
            return handlers.substitute(step, both[1])(carry, both[0])

        msg["args"] = given_step, first, (inputs, rows), length, reverse
        others = {name: x for name, x in self.data.items() if name not in series}
        return handlers.substitute(data=others).process_message(msg)


def trace_at(call: Data, values: Values) -> dict[str, Site]:
    return handlers.trace(_Given(_seeded(call), values)).get_trace()


def log_joint(call: Data, values: Values, imputed: Collection[str]) -> Array:
    """NumPyro's log density, plus the prior of the masked entries of the `imputed` sites."""
    total, sites = log_density(_Given(_seeded(call), values), (), {}, {})
    # `obs_mask` makes every entry latent, and gives the unused ones an improper flat density.
    # With their prior they integrate to one.
    for site in map(sites.__getitem__, imputed):
        prior, value = site["fn"], site["value"]
        while isinstance(prior, MaskedDistribution | ExpandedDistribution):
            prior = prior.base_dist
        total += jnp.sum(prior.log_prob(value) - site["fn"].log_prob(value))
    return total


def bijection_of(site: Site) -> Any:
    """The map from unconstrained numbers onto a latent site's support."""
    name, law = site["name"], site["fn"]
    try:
        if not law.support.is_discrete:
            return biject_to(law.support)
    except NotImplementedError as error:
        raise ValueError(
            f"NumPyro has no map from unconstrained numbers onto the support of the latent site "
            f"{name!r} ({law.support}). Reparameterise it, as with numpyro.infer.reparam."
        ) from error
    raise ValueError(
        f"The latent site {name!r} is discrete, and Langevin dynamics needs gradients. Sum it out "
        "(as dist.MixtureSameFamily does), or pass its data as obs=."
    )


def is_unconstrained(support: Any) -> bool:
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return type(support) is type(constraints.real)


def through_supports(
    call: Data,
    scanned: Collection[str],
    inputs: Values,
    convert: Callable[[Any, Array], tuple[Array, Any]],
) -> dict[str, Any]:
    """Visit the latent sites in order, for supports that depend on data or on earlier sites.

    `convert(bijection, input)` gives a site's value and a note, and the notes are returned.
    """

    def choose(site: Site, step: Array | None) -> tuple[Array, Any]:
        given = inputs[site["name"]]
        return convert(bijection_of(site), given if step is None else given[step])

    return visit(call, choose, {name: len(inputs[name]) for name in scanned})[1]


def refuse_subsampling(sites: dict[str, Site]) -> None:
    for name, site in sites.items():
        if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
            raise ValueError(
                f"The plate {name!r} subsamples, so the model has no fixed density. Remove "
                "subsample_size, or use lj.Minibatch."
            )


def plates_of(site: Site) -> tuple[str | None, ...]:
    """For each axis of a site's value, the name of the plate that it runs over, if any."""
    shape = jnp.shape(site["value"])
    batch = len(shape) - (site["fn"].event_dim if site["type"] == "sample" else 0)
    plates = {(batch + plate.dim, plate.size): plate.name for plate in site["cond_indep_stack"]}
    return tuple(plates.get(axis) for axis in enumerate(shape))
