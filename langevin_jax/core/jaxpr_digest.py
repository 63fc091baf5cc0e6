"""A digest of a jaxpr that is equal between processes, so that a checkpoint can store it.

It hashes the dataflow graph of the outputs. Names, shardings, equation order, dead code and `jit`
boundaries have no effect, which also keeps it equal across devices and most versions of JAX.
Parameters that are arbitrary Python objects, such as callbacks and derivative rules, are omitted.
"""

import enum
import hashlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, Literal

_IDENTITY_PRIMITIVES = frozenset({"copy", "name", "pvary", "reshard", "sharding_constraint"})
_IGNORED_PARAMETERS = frozenset({"inline", "name", "precision", "unroll", "weak_type"})


def compute_jaxpr_digest(jaxpr: Jaxpr) -> str:
    """The digest of the operations, the literals and the values of `jaxpr.consts`."""
    inputs = [_hash_values("input", index) for index in range(len(jaxpr.invars))]
    return _hash_values(*_hash_outputs(jaxpr, inputs))


def _hash_outputs(jaxpr: Jaxpr, inputs: Sequence[str]) -> list[str]:
    digests: dict[Any, str] = dict(zip(jaxpr.invars, inputs, strict=True))
    digests.update(zip(jaxpr.constvars, map(_hash_array, jaxpr.consts), strict=True))

    def read_digest(atom: Any) -> str:
        if isinstance(atom, Literal):
            return _hash_array(np.asarray(atom.val, atom.aval.dtype))  # type: ignore[attr-defined]
        return digests[atom]

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, list(map(read_digest, equation.invars))
        refs = [x for x in equation.invars if isinstance(x.aval, jax.ref.AbstractRef)]
        if name == "jit" and not refs:
            outputs = _hash_outputs(equation.params["jaxpr"], operands)
        elif name in _IDENTITY_PRIMITIVES:
            outputs = operands
        else:
            parameters = [
                (key, encoded)
                for key, value in sorted(equation.params.items())
                if key not in _IGNORED_PARAMETERS and (encoded := _encode_parameter(value))
            ]
            digest = _hash_values(name, parameters, operands)
            outputs = [_hash_values(digest, index) for index in range(len(equation.outvars))]
            digests.update((ref, _hash_values(digest, digests[ref])) for ref in refs)
        digests.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read_digest, jaxpr.outvars))


def _encode_parameter(value: Any) -> Any:
    """A value with a stable `repr`. It is falsy for the usual defaults, which JAX may add."""
    if isinstance(value, Jaxpr):
        return compute_jaxpr_digest(value)
    if isinstance(getattr(value, "params", None), dict):  # The operation of `call_hi_primitive`.
        return type(value).__name__, _encode_parameter(sorted(value.params.items()))
    if isinstance(value, tuple | list):
        items = list(map(_encode_parameter, value))
        return items if any(items) else None
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, np.ndarray):
        return _hash_array(value)
    if isinstance(value, int | float | str | np.generic | np.dtype) and value is not False:
        return str(value)
    return None


def _hash_array(array: Any) -> str:
    is_readable = not isinstance(array, jax.core.Tracer | jax.Ref)
    if not is_readable or not getattr(array, "is_fully_addressable", True):
        return _hash_values(array.shape)
    if isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        with jax.core.eval_context():
            array = jax.random.key_data(array)
    array = np.asarray(array)
    return _hash_values(str(array.dtype), array.shape, hashlib.sha256(array.tobytes()).digest())


def _hash_values(*values: Any) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]
