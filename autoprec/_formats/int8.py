"""int8 in all three matmuls, with a scale for each row, as in torchao's int8 training."""

import jax
import jax.numpy as jnp
from jax import lax

from autoprec._formats.operands import SMALLEST_MAXIMUM, Layout, Operand, with_peak
from autoprec._formats.quantized import Quantized
from autoprec._formats.scaled_product import Recipe
from autoprec._policy.formats import register

_LIMIT = 127.0


def to_int8(x: jax.Array, maximum: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns float32 `x` in int8, with `maximum` at the top, and the factor that undoes that."""
    # A value of half the maximum is a tie, which the last bit of the scale decides. XLA would
    # move that bit, by multiplying with 1 / 127 and by merging the two divisions.
    limit = lax.optimization_barrier(jnp.float32(_LIMIT))
    factor = jnp.maximum(maximum, SMALLEST_MAXIMUM) / limit
    scale = 1 / lax.optimization_barrier(factor)
    return jnp.round(x * scale).astype(jnp.int8), factor


def _by_row(x: jax.Array, layout: Layout) -> Operand:
    return Operand(*to_int8(*with_peak(x, layout, by_row=True, or_inf=True)))


register(Quantized(Recipe("int8", _by_row, _by_row, _by_row, balanced=True), "int8"))
