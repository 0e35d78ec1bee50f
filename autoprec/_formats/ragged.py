"""The part of a ragged dot that belongs to no group."""

import jax
import jax.numpy as jnp

from autoprec._formats.bilinear import Axes, Bilinear
from autoprec._formats.matmul import Matmul


def clear_unused(matmul: Matmul, x: jax.Array, position: int) -> jax.Array:
    """Returns a matmul's operand (0, 1) or result (2), with zeros past `sum(group_sizes)`.

    Nothing reads those rows, so they may hold anything, and must not set a scale. Clearing the
    result clears its gradient. Other matmuls have no such rows.
    """
    numbers = matmul.params.get("ragged_dot_dimension_numbers")
    if numbers is None:
        return x
    axes = Bilinear.of(matmul).axes
    ragged, names = axes[0][numbers.lhs_ragged_dimensions[0]], axes[position]
    if ragged not in names or ragged.startswith("b"):  # A ragged batch ignores the sizes.
        return x
    (group_sizes,) = matmul.extra
    total = jnp.sum(group_sizes, -1)
    if total.ndim:
        # There is a list of sizes for each batch, and each axis of its kind before the ragged one.
        outer = _named(axes[0], "b") + _named(axes[0], ragged[0])[: total.ndim]
        where = [names.index(name) for name in outer[: total.ndim]]
        total = total.transpose(sorted(range(total.ndim), key=where.__getitem__))
        total = jnp.expand_dims(total, [axis for axis in range(x.ndim) if axis not in where])
    index = jax.lax.broadcasted_iota(total.dtype, x.shape, names.index(ragged))
    return jnp.where(index < total, x, 0)


def _named(axes: Axes, letter: str) -> list[str]:
    return sorted((name for name in axes if name[0] == letter), key=lambda name: int(name[1:]))
