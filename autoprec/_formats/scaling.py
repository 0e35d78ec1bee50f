"""Scaling one tensor into FP8."""

import jax
import jax.numpy as jnp
from jax import lax

from autoprec._formats.operands import (
    SMALLEST_MAXIMUM,
    Blocks,
    Layout,
    Operand,
    largest,
    widen,
    with_peak,
)
from autoprec._policy.dtypes import BF16, F32
from autoprec._policy.fp8 import FP8_DTYPES, Scaled

# The blocks that Blackwell multiplies have this length, and a power of two for a scale.
_MX_LENGTH = 32


def quantize(
    x: jax.Array, cast: Scaled, layout: Layout, remembered: tuple[jax.Array, bool] | None = None
) -> Operand:
    """Returns `x` in FP8.

    Args:
        x: A bf16 operand.
        cast: How to scale and round it.
        layout: Its axes.
        remembered: The largest magnitude in the history, and whether that might be 0.
    """
    if isinstance(cast.per, tuple):
        blocks = layout.to_blocks(widen(x), cast.per)
        codes, scales = to_fp8(blocks, largest(blocks, (-3, -1)), cast)
        values = layout.from_blocks(codes.astype(F32) * scales, x.shape).astype(BF16)
        if cast.per[1] != _MX_LENGTH or not cast.power_of_two:
            return Operand(values)
        return Operand(values, blocks=Blocks(codes, scales, (codes.dtype, jnp.float8_e8m0fnu)))
    x, maximum = with_peak(x, layout, by_row=cast.per == "row")
    if remembered is not None:
        past, may_be_empty = remembered
        past = jnp.broadcast_to(past, maximum.shape)
        maximum = jnp.where(past > 0, past, maximum) if may_be_empty else past
    return Operand(*to_fp8(x, maximum, cast), is_shift=cast.power_of_two)


def to_fp8(x: jax.Array, maximum: jax.Array, cast: Scaled) -> tuple[jax.Array, jax.Array]:
    """Returns float32 `x` in FP8, with `maximum` at the top, and the factor that undoes that."""
    dtype = FP8_DTYPES[cast.dtype]
    limit = float(jnp.finfo(dtype).max)
    scale = (limit / 2**cast.margin) / jnp.maximum(maximum, SMALLEST_MAXIMUM)
    if cast.power_of_two:
        # Clears the mantissa. exp2(floor(log2(scale))) is inexact.
        bits = lax.bitcast_convert_type(scale, jnp.int32) & 0x7F800000
        scale = lax.bitcast_convert_type(bits, F32)
    # The cast does not saturate by itself. An overflow must survive the clip, or the optimizer
    # would take the step.
    scaled = jnp.where(jnp.isfinite(x), jnp.clip(x * scale, -limit, limit), jnp.nan)
    # XLA drops a round trip through FP8 unless something stands in the way.
    return lax.optimization_barrier(scaled.astype(dtype)), 1 / scale
