"""Spells a draw of random bits as a function of each element's place, so that a block can make its
own. The bits are those that JAX's default generator gives the whole array.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry2x32_p

from autoprec import _jax
from autoprec._facts import summaries
from autoprec._jax import AnyJaxpr, Array, Eqn

_BITS, _BITCAST = "random_bits", "bitcast_convert_type"


def is_draw(eqn: Eqn) -> bool:
    """Returns whether an op is one of `jax.random`'s that any block of can be made alone."""
    if eqn.primitive.name == _BITCAST:  # The part of one that is no cheap op.
        return eqn.invars[0].aval.dtype.kind == "u"
    body = _jax.jit_body(eqn)
    eqns = _jax.inlined(body).eqns if body and _jax.is_library(body) else [eqn]
    rest = (x for x in eqns if not _is_counted(x) and x.primitive.name != _BITCAST)
    return any(map(_is_counted, eqns)) and all(map(summaries.is_cheap, rest))


def is_held(eqn: Eqn) -> bool:
    """Returns whether an op draws bits that can only be made all at once."""
    inside = (x for body in _jax.bodies(eqn) for x in _jax.walk(body))
    return any(x.primitive.name == _BITS and not _is_counted(x) for x in (eqn, *inside))


def counted(eqn: Eqn) -> AnyJaxpr | None:
    """Returns the ops that hash each element's place, if this op draws bits in that way."""
    if not _is_counted(eqn):
        return None
    [key], [out], shape = eqn.invars, eqn.outvars, eqn.params["shape"]

    @_jax.lenient()
    def draw(keys: Array) -> list[Array]:
        words = (lax.index_in_dim(jax.random.key_data(keys), i, -1, False) for i in (0, 1))
        halves = [lax.expand_dims(x, range(key.aval.ndim, out.aval.ndim)) for x in words]
        high, low = _places(out.aval, shape)
        if _is_partitionable(eqn):
            one, other = _hashed(*halves, high, low)
            if (dtype := out.aval.dtype).itemsize == 8:
                return [one.astype(dtype) << dtype.type(32) | other.astype(dtype)]
            return [(one ^ other).astype(dtype)]
        # The older generator hashes a place in the first half together with one in the second.
        size = math.prod(shape)
        half = np.uint32(-(-size // 2))
        first = jnp.where(low < half, low, low - half)
        second = jnp.where(first + half < np.uint32(size), first + half, np.uint32(0))
        return [jnp.where(low < half, *_hashed(*halves, first, second))]

    return _jax.trace(draw, [key.aval])


def on_key_data(jaxpr: AnyJaxpr) -> AnyJaxpr:
    """Returns a jaxpr that takes `data_of` its keys, so that both passes may read them."""
    inputs, eqns = list(jaxpr.invars), list(jaxpr.eqns)
    for i, key in enumerate(jaxpr.invars):
        if jax.dtypes.issubdtype(key.aval.dtype, jax.dtypes.prng_key):
            [data] = _jax.trace(lambda x: [data_of(x)], [key.aval]).out_avals
            [eqn] = _jax.flat(
                lambda x: [jax.random.wrap_key_data(x, impl="threefry2x32")], [data]
            ).eqns
            inputs[i] = eqn.invars[0]
            eqns.insert(0, eqn.replace(outvars=[key], source_info=jaxpr.eqns[0].source_info))
    return _jax.assemble(inputs, jaxpr.outvars, eqns)


def data_of(array: Array) -> Array:
    is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(array) if is_key else array


def _is_counted(eqn: Eqn) -> bool:
    if eqn.primitive.name != _BITS or len(eqn.outvars) != 1:
        return False
    shape, width = eqn.params["shape"], eqn.params["bit_width"]
    if str(eqn.invars[0].aval.dtype) != "key<fry>" or not all(type(n) is int for n in shape):
        return False
    if _is_partitionable(eqn):
        return max(shape, default=1) < 2**31
    return width == 32 and math.prod(shape) < 2**32 - 1


def _is_partitionable(eqn: Eqn) -> bool:
    with eqn.ctx.manager:
        return jax.config.jax_threefry_partitionable


def _places(aval: Any, shape: Sequence[int]) -> tuple[Array, Array]:
    """Returns the two 32-bit halves of each element's place within the last dimensions, `shape`."""
    sharding = aval.sharding if any(aval.sharding.spec) else None
    high = low = lax.broadcast_in_dim(np.uint32(0), aval.shape, (), out_sharding=sharding)
    for dim, size in enumerate(shape, aval.ndim - len(shape)):
        index = lax.broadcasted_iota(np.uint32, aval.shape, dim, out_sharding=sharding)
        stride = math.prod(aval.shape[dim + 1 :])
        if math.prod(shape) <= 2**32:
            low += index * np.uint32(stride % 2**32)
            continue
        for bit in range((size - 1).bit_length()):  # Long multiplication, for want of 64 bits.
            taken = (index >> bit) & 1
            upper, lower = map(np.uint32, divmod(stride << bit, 2**32))
            low, before = low + taken * lower, low
            high += taken * upper + (low < before)
    return high, low


def _hashed(*words: Array) -> list[Array]:
    first, *rest = _jax.varying_alike(*jnp.broadcast_arrays(*words))
    # Under shard_map, JAX does not say that the results vary as the operands do.
    return [*_jax.varying_alike(first, *threefry2x32_p.bind(first, *rest))[1:]]
