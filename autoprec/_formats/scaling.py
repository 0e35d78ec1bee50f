"""Scaling one tensor into FP8."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from autoprec._policy.dtypes import BF16, F32
from autoprec._policy.fp8 import FP8_DTYPES, Scaled

# The scale of an all-zero tensor must be finite.
_SMALLEST_MAXIMUM = 1e-30


def widen(x: jax.Array) -> jax.Array:
    """Returns bf16 `x` in float32, by way of its bits.

    XLA would drop a plain cast together with the one that made `x`, in some kernels only, and
    then keep `x` in float32 between finding its maximum and scaling it.
    """
    bits = lax.bitcast_convert_type(x, jnp.uint16).astype(jnp.uint32)
    return lax.bitcast_convert_type(bits << 16, F32)


def quantize(
    x: jax.Array,
    cast: Scaled,
    *,
    summed: Sequence[int],
    rows: Sequence[int],
    pooled: Sequence[int],
    remembered: tuple[jax.Array, bool] | None = None,
) -> tuple[jax.Array, jax.Array | None]:
    """Returns FP8 values, and the float32 factor that brings them back to the size of `x`.

    The factor is constant along `summed`, so it can be applied after the matmul. A factor for
    each block could not, so blocks come back as bf16 values with theirs applied, and None.

    Args:
        x: A bf16 operand.
        cast: How to scale and round it.
        summed: The axes that the matmul sums over.
        rows: The axes that count as rows in a block.
        pooled: The axes that one scale for the whole tensor spans.
        remembered: The largest magnitude in the history, and whether that might be 0.
    """
    x = widen(x)
    if isinstance(cast.per, tuple):
        return _round_blocks(x, cast, cast.per, rows, summed).astype(BF16), None
    maximum = _maximum(x, summed if cast.per == "row" else pooled)
    if remembered is not None:
        past, may_be_empty = remembered
        past = jnp.broadcast_to(past, maximum.shape)
        maximum = jnp.where(past > 0, past, maximum) if may_be_empty else past
    return _cast(x, maximum, cast)


def _maximum(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    return jnp.max(jnp.abs(x), tuple(axes), keepdims=True, initial=0)


def _cast(x: jax.Array, maximum: jax.Array, cast: Scaled) -> tuple[jax.Array, jax.Array]:
    dtype = FP8_DTYPES[cast.dtype]
    limit = float(jnp.finfo(dtype).max)
    scale = (limit / 2**cast.margin) / jnp.maximum(maximum, _SMALLEST_MAXIMUM)
    if cast.power_of_two:
        # Clears the mantissa. exp2(floor(log2(scale))) is inexact.
        bits = lax.bitcast_convert_type(scale, jnp.int32) & 0x7F800000
        scale = lax.bitcast_convert_type(bits, F32)
    # The cast does not saturate by itself. An overflow must survive the clip, or the optimizer
    # would take the step.
    scaled = jnp.where(jnp.isfinite(x), jnp.clip(x * scale, -limit, limit), jnp.nan)
    # XLA drops a round trip through FP8 unless something stands in the way.
    return lax.optimization_barrier(scaled.astype(dtype)), 1 / scale


def _round_blocks(
    x: jax.Array, cast: Scaled, block: tuple[int, int], rows: Sequence[int], summed: Sequence[int]
) -> jax.Array:
    """Views `x` as matrices of `rows` by `summed`, and rounds each block with its own scale."""
    others = [axis for axis in range(x.ndim) if axis not in (*rows, *summed)]
    order = (*others, *rows, *summed)
    lead = [x.shape[axis] for axis in others]
    m, k = (math.prod(x.shape[axis] for axis in axes) for axes in (rows, summed))
    m_blocks, k_blocks = ((size + b - 1) // b for size, b in zip((m, k), block, strict=True))
    padded = (m_blocks * block[0], k_blocks * block[1])

    matrices = x.transpose(order).reshape(*lead, m, k)
    matrices = jnp.pad(matrices, [(0, 0)] * len(lead) + [(0, padded[0] - m), (0, padded[1] - k)])
    blocks = matrices.reshape(*lead, m_blocks, block[0], k_blocks, block[1])
    values, factor = _cast(blocks, _maximum(blocks, (-3, -1)), cast)
    matrices = (values.astype(F32) * factor).reshape(*lead, *padded)[..., :m, :k]
    rounded = matrices.reshape([x.shape[axis] for axis in order])
    return rounded.transpose([order.index(axis) for axis in range(x.ndim)])
