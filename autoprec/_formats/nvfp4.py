"""NVFP4, after TransformerEngine's recipe: E2M1 values under two levels of scales.

Each block of 16 has an E4M3 scale, and the tensor a float32 one. Gradients are rounded
stochastically, and both operands of the weight gradient go through a Hadamard transform.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from autoprec._formats.operands import (
    SMALLEST_MAXIMUM,
    Blocks,
    Layout,
    Operand,
    largest,
    largest_or_inf,
    mix,
    widen,
)
from autoprec._formats.quantized import Quantized
from autoprec._formats.scaled_product import Recipe
from autoprec._policy.dtypes import BF16, F32
from autoprec._policy.formats import register

_LENGTH = 16
_DTYPES = (jnp.float4_e2m1fn, jnp.float8_e4m3fn)
_LARGEST_CODE, _LARGEST_SCALE = 6.0, 448.0

# Drawn at random once. They keep a constant block from landing on one element.
_SIGNS = np.array([1, -1, -1, 1, 1, 1, -1, 1, -1, -1, -1, 1, -1, 1, 1, 1])
_HADAMARD = _SIGNS[:, None] * functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 4) / 4


def _quantize(x: jax.Array, layout: Layout, *, rows: int = 1, stochastic: bool = False) -> Operand:
    x = widen(_spread(x, layout) if layout.matmul == "weight_gradient" else x)
    maximum = jnp.maximum(largest_or_inf(x, layout.pooled), SMALLEST_MAXIMUM)
    factor = maximum / (_LARGEST_CODE * _LARGEST_SCALE)
    blocks = layout.to_blocks(x * (1 / factor), (rows, _LENGTH))
    scales = (largest(blocks, (-3, -1)) / _LARGEST_CODE).astype(_DTYPES[1])
    scales = lax.optimization_barrier(scales).astype(F32)  # Or XLA would drop the round trip.
    scaled = jnp.clip(blocks * jnp.where(scales > 0, 1 / scales, 0), -_LARGEST_CODE, _LARGEST_CODE)

    # E2M1 holds 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
    step = jnp.where(jnp.abs(scaled) < 2, 0.5, jnp.where(jnp.abs(scaled) < 4, 1.0, 2.0))
    if stochastic:
        below = jnp.floor(scaled / step)
        is_up = _uniform(x, layout, blocks.shape) < scaled / step - below
        codes = jnp.where(is_up, below + 1, below) * step
    else:
        codes = jnp.round(scaled / step) * step
    # A code times its scale has six bits, so bf16 holds just what the hardware multiplies.
    values = layout.from_blocks(codes * scales, x.shape).astype(BF16)
    return Operand(values, factor, blocks=Blocks(codes, scales, _DTYPES))


def _spread(x: jax.Array, layout: Layout) -> jax.Array:
    """Shares each outlier among its block. Done to both operands, this cancels in their product.

    A last block that is not full stays as it is.
    """
    matrices = layout.to_matrices(x)
    *others, size = matrices.shape
    full, rest = jnp.split(matrices, [size // _LENGTH * _LENGTH], axis=-1)
    blocks = full.reshape(*others, size // _LENGTH, _LENGTH) @ _HADAMARD.astype(BF16)
    return layout.from_matrices(jnp.concatenate([blocks.reshape(full.shape), rest], -1), x.shape)


def _uniform(x: jax.Array, layout: Layout, shape: tuple[int, ...]) -> jax.Array:
    """Returns a number in [0, 1) for each element of `x`'s blocks, with `x` itself as the key.

    So each step draws afresh, with no state to save. The key is a sum of integers, which is the
    same in any order and under any sharding.
    """
    bits = lax.bitcast_convert_type(x, jnp.uint32) >> 16
    key = layout.to_matrices(bits).sum((-2, -1), dtype=jnp.uint32)[..., None, None, None, None]
    row, block, place = (lax.broadcasted_iota(jnp.uint32, shape[-4:], axis) for axis in (0, 2, 3))
    hashed = mix(mix(mix(key) + row[:, :, :1, :1]) + (block * _LENGTH + place)[:1])
    return (hashed >> 8).astype(F32) / 2**24


# Square blocks round a weight alike in the forward and the backward pass.
_WEIGHTS = functools.partial(_quantize, rows=_LENGTH)
_GRADIENTS = functools.partial(_quantize, stochastic=True)

register(Quantized(Recipe("nvfp4", _quantize, _WEIGHTS, _GRADIENTS, balanced=True), "nvfp4"))
