"""One operand of a quantised matmul: how its axes lie, and what rounding it gives."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import layout as layouts

from autoprec._policy.dtypes import F32

# The scale of an all-zero tensor must be finite.
SMALLEST_MAXIMUM = 1e-30


@dataclasses.dataclass(frozen=True)
class Layout:
    """The part that each axis of an operand plays.

    Attributes:
        summed: The axes that the matmul sums over, in the same order for both operands.
        rows: The axes that count as rows in a block.
        pooled: The axes that one scale for the whole tensor spans.
        matmul: Which of a layer's three matmuls this is.
        role: Whether the operand is the layer's `"inputs"`, `"weights"` or `"gradients"`.
        alone_on_a_gpu: Whether it is compiled for one GPU.
    """

    summed: Sequence[int]
    rows: Sequence[int]
    pooled: Sequence[int]
    matmul: str = "output"
    role: str = "inputs"
    alone_on_a_gpu: bool = False

    def order(self, rank: int) -> tuple[int, ...]:
        """Returns the axes in the order that `to_matrices` puts them in."""
        others = [axis for axis in range(rank) if axis not in (*self.rows, *self.summed)]
        return (*others, *self.rows, *self.summed)

    def to_matrices(self, x: jax.Array) -> jax.Array:
        """Returns `x` with the axes (*others, rows, summed)."""
        m, k = self._sizes(x.shape)
        x = x.transpose(self.order(x.ndim))
        return x.reshape(*x.shape[: x.ndim - len(self.rows) - len(self.summed)], m, k)

    def from_matrices(self, matrices: jax.Array, shape: Sequence[Any]) -> jax.Array:
        """Undoes `to_matrices` for an operand of this shape."""
        order = self.order(len(shape))
        x = matrices.reshape([shape[axis] for axis in order])
        return x.transpose([order.index(axis) for axis in range(len(shape))])

    def to_blocks(self, x: jax.Array, block: tuple[int, int]) -> jax.Array:
        """Returns `x`, padded with zeros, as (*others, blocks, block[0], blocks, block[1])."""
        matrices = self.to_matrices(x)
        *others, m, k = matrices.shape
        down, across = ((size + b - 1) // b for size, b in zip((m, k), block, strict=True))
        padding = [(0, 0)] * len(others) + [(0, down * block[0] - m), (0, across * block[1] - k)]
        return jnp.pad(matrices, padding).reshape(*others, down, block[0], across, block[1])

    def from_blocks(self, blocks: jax.Array, shape: Sequence[Any]) -> jax.Array:
        """Undoes `to_blocks` for an operand of this shape."""
        m, k = self._sizes(shape)
        return self.from_matrices(join_blocks(blocks)[..., :m, :k], shape)

    def _sizes(self, shape: Sequence[Any]) -> list[Any]:
        return [math.prod(shape[axis] for axis in axes) for axes in (self.rows, self.summed)]


class Blocks(NamedTuple):
    """An operand in a form that Blackwell multiplies: its values are `codes * scales`.

    Attributes:
        codes: Laid out as by `Layout.to_blocks`.
        scales: One for each block.
        dtypes: The narrow dtypes that hold those two exactly.
    """

    codes: jax.Array
    scales: jax.Array
    dtypes: tuple[Any, Any]


class Operand(NamedTuple):
    """A rounded operand, which stands for `values * factor`.

    Attributes:
        values: In 8 bits; or in bf16, if not quantised or with their blocks' scales applied.
        factor: Float32 and constant along the summed axes, so it can follow the matmul.
        is_shift: Whether `factor` holds only powers of two.
        blocks: `values` again, if there is hardware for their blocks.
    """

    values: jax.Array
    factor: jax.Array | None = None
    is_shift: bool = False
    blocks: Blocks | None = None


def join_blocks(blocks: jax.Array) -> jax.Array:
    """Returns the padded matrices that `Layout.to_blocks` cut up."""
    *others, down, height, across, length = blocks.shape
    return blocks.reshape(*others, down * height, across * length)


def widen(x: jax.Array) -> jax.Array:
    """Returns bf16 `x` in float32, by way of its bits.

    XLA would drop a plain cast together with the one that made `x`, in some kernels only, and
    then keep `x` in float32 between finding its maximum and scaling it.
    """
    bits = lax.bitcast_convert_type(x, jnp.uint16).astype(jnp.uint32)
    return lax.bitcast_convert_type(bits << 16, F32)


def largest(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    """Returns the largest magnitude along `axes`, which keep a size of 1."""
    return jnp.max(jnp.abs(x), tuple(axes), keepdims=True, initial=0)


def with_peak(
    x: jax.Array, layout: Layout, *, by_row: bool, or_inf: bool = False
) -> tuple[jax.Array, jax.Array]:
    """Returns a bf16 operand in float32 and its largest magnitudes, as XLA fuses them best."""
    find = largest_or_inf if or_inf else largest
    axes, is_weight = layout.summed if by_row else layout.pooled, layout.role == "weights"
    if is_weight and not by_row:  # XLA reads the float32 weight twice, and stores no bf16 copy.
        return widen(x), lax.reduce_precision(find(x.astype(F32), axes), 8, 7)
    if is_weight and layout.alone_on_a_gpu:  # Or the cast would transpose, and find no maximum.
        x = layouts.with_layout_constraint(x, layouts.Layout(tuple(range(x.ndim))))
    x = sizes = widen(x)
    if layout.role == "gradients" and len(axes) == x.ndim > 1:
        # By columns first, in the kernel that sums a gain's or a bias's gradient.
        sizes = lax.optimization_barrier(find(x, range(x.ndim - 1)))
    return x, find(sizes, axes)


def largest_or_inf(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    """The same for formats with no NaN, whose scale must carry it. Not every `max` keeps a NaN."""
    sizes = lax.bitcast_convert_type(x, jnp.int32) & 0x7FFFFFFF
    bits = jnp.minimum(sizes.max(tuple(axes), keepdims=True, initial=0), 0x7F800000)
    return lax.bitcast_convert_type(bits, F32)


def mix(h: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser: each bit of the input flips half the bits of the output."""
    h = (h ^ (h >> 16)) * np.uint32(0x85EBCA6B)
    h = (h ^ (h >> 13)) * np.uint32(0xC2B2AE35)
    return h ^ (h >> 16)
