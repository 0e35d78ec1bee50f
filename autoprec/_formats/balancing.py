"""Evens out the two operands of a weight's gradient, token by token.

That matmul sums over tokens, so they share each scale. A token whose input is huge and whose
gradient is tiny or zero, as padding's is, adds little to the sum and would yet set the scale. To
move a power of two from one of its rows to the other changes no product, and gives it its share.
"""

import jax
import jax.numpy as jnp
from jax import lax

from autoprec._formats.bilinear import Axes
from autoprec._formats.dots import arrange
from autoprec._formats.operands import largest_or_inf, widen
from autoprec._policy.dtypes import F32


def balanced(axes: tuple[Axes, Axes, Axes], *operands: jax.Array) -> list[jax.Array]:
    """Returns two bf16 operands with the same product, and like maxima in each token's rows."""
    maxima = [
        largest_or_inf(widen(x), [i for i, name in enumerate(own) if name not in other])
        for x, own, other in zip(operands, axes[:2], axes[1::-1], strict=True)
    ]
    left, right = maxima[0], arrange(maxima[1], axes[1], axes[0])
    exponents = [lax.bitcast_convert_type(x, jnp.int32) >> 23 for x in (left, right)]
    shift = jnp.clip((exponents[1] - exponents[0]) >> 1, -126, 126)
    powers = (lax.bitcast_convert_type((127 + n) << 23, F32) for n in (shift, -shift))
    factors = (jnp.where((left > 0) & (right > 0), power, 0) for power in powers)
    return [
        x * arrange(factor, axes[0], own).astype(x.dtype)
        for x, factor, own in zip(operands, factors, axes, strict=False)
    ]
