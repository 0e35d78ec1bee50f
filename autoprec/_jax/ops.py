"""Primitives, and the few that we bind ourselves."""

import functools
import gc
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax._src import dispatch, literals
from jax.extend.core import primitives

from autoprec._jax.traces import current_trace, is_tracer
from autoprec._jax.types import Array, Aval, Params, Primitive

JIT = primitives.jit_p.name
CHECKPOINT = primitives.remat_p.name
CUSTOM_JVP = primitives.custom_jvp_call_p.name
REPLACEMENT = "autoprec_replacement"
HIJAX = "call_hi_primitive"
CUSTOM_VJP = primitives.custom_vjp_call_p.name
CUSTOM_RULES = (CUSTOM_JVP, CUSTOM_VJP)


def primitive_names() -> set[str]:
    """Returns the name of every primitive defined so far. JAX keeps no register of them."""
    return {item.name for item in gc.get_objects() if issubclass(type(item), Primitive)}


def result_avals(primitive: Primitive, params: Params, avals: Sequence[Aval]) -> list[Any]:
    """Returns the types of an op's results, and raises what JAX would for bad operands."""
    out, _ = primitive.abstract_eval(*avals, **params)
    return list(out) if primitive.multiple_results else [out]


def compile_when_eager(primitive: Primitive) -> None:
    """Makes one of our primitives run by its lowering outside a jit too."""
    primitive.def_impl(functools.partial(dispatch.apply_primitive, primitive))


def convert(array: Array, dtype: np.dtype, weak_type: bool) -> Any:
    return lax.convert_element_type_p.bind(
        array, new_dtype=dtype, weak_type=weak_type, sharding=None
    )


def is_deleted(array: Array) -> bool:
    return isinstance(array, jax.Array) and not is_tracer(array) and array.is_deleted()


def overwrite(array: Array, new: Array) -> None:
    """Gives a concrete array the values of another of its type, for all who hold it."""
    array._replace_with(new.copy())


def broadcast(array: Array, shape: tuple[Any, ...], like: Any) -> Any:
    """Broadcasts a scalar, or an array of the same rank, and shards it as `like` is."""
    sharding = jax.typeof(like).sharding
    explicit = like.shape == shape and any(sharding.spec)
    dimensions = tuple(range(array.ndim))
    return lax.broadcast_in_dim(
        array, shape, dimensions, out_sharding=sharding if explicit else None
    )


def as_array(value: Any) -> Any:
    """Returns a jaxpr's constant as the array that running the jaxpr would have returned."""
    constant = (np.ndarray, np.generic, literals.TypedNdArray)
    is_number = isinstance(value, constant) and jax.typeof(value).dtype != jax.dtypes.float0
    return current_trace().stage_value(value) if is_number else value
