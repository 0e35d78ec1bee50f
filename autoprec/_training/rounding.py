"""Rounding float32 values to a 16-bit format's grid, without leaving float32.

XLA may drop a cast to 16 bits and back, and with it the very error that compensation tracks.
So nothing here casts: values are scaled by powers of two, which is exact, and floored.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from autoprec._formats.operands import mix
from autoprec._policy.dtypes import F32

_REMAINDER_STEPS = 2.0**16  # Per gap in the grid. Enough for every bit that bfloat16 drops.


def split(x: jax.Array, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
    """Returns the nearest value that `dtype` holds, in float32, and the rest as an int16."""
    gap, inverse = _gap(x, dtype)
    position = x * inverse
    nearest = jnp.floor(position + 0.5)  # Ties go up, so the rest is in int16's range.
    return nearest * gap, ((position - nearest) * _REMAINDER_STEPS).astype(jnp.int16)


def join(rounded: jax.Array, remainder: jax.Array) -> jax.Array:
    """Returns the float32 value that `split` took apart, given its 16-bit and int16 halves.

    The result is within half a gap of `rounded` whatever the remainder, so weights can be pruned
    or replaced behind the optimizer's back.
    """
    x, fraction = rounded.astype(F32), remainder.astype(F32) / _REMAINDER_STEPS
    # The grid is finer just below a power of two, so measure it on the remainder's side.
    gap, _ = _gap(x + jnp.sign(fraction) * jnp.abs(x) * 2.0**-12, rounded.dtype)
    return x + fraction * gap


def stochastic(x: jax.Array, dtype: np.dtype, seed: jax.Array) -> jax.Array:
    """Returns one of `x`'s two neighbours in `dtype`, in float32, such that the mean is `x`."""
    gap, inverse = _gap(x, dtype)
    position = x * inverse
    below = jnp.floor(position)
    return (below + (uniform(seed, x.shape) < position - below).astype(F32)) * gap


def fold_in(seed: jax.Array, number: int) -> jax.Array:
    """Returns a uint32 seed that is unrelated to those for other seeds and numbers."""
    return mix(mix(jnp.asarray(seed, jnp.uint32)) + np.uint32(number))


def _gap(x: jax.Array, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
    """Returns the distance between `dtype`'s values around `x`, and its reciprocal."""
    info = jnp.finfo(dtype)
    exponent = ((lax.bitcast_convert_type(x, jnp.int32) >> 23) & 0xFF) - 127
    # Subnormals share one gap. It must stay a normal float32, or XLA flushes it to zero.
    power = jnp.maximum(exponent - info.nmant, max(info.minexp - info.nmant, -126))
    return _two_to_the(power), _two_to_the(-power)


def _two_to_the(power: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type((power + 127) << 23, F32)  # jnp.exp2 is inexact.


def uniform(seed: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Returns noise in [0, 1) by hashing each element's index.

    Unlike `jax.random`, this is a dozen integer ops that fuse into the update, and no setting of
    JAX's changes it, so a resumed run draws the same noise.
    """
    index = jnp.zeros((), jnp.uint32)
    for size in shape:
        places = lax.iota(jnp.uint32, size).reshape((1,) * index.ndim + (size,))
        index = index[..., None] * np.uint32(size) + places
    return (mix(index * np.uint32(0x9E3779B9) + seed) >> 8).astype(F32) * 2.0**-24
