"""The dot of two rounded operands, spelled so that XLA picks a kernel for their format."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from autoprec._formats.bilinear import Axes
from autoprec._formats.operands import Blocks, Operand, join_blocks
from autoprec._policy.dtypes import BF16, F32, FP16

# An int32 holds the sum of this many products of int8s.
_INT32_TERMS = (2**31 - 1) // 127**2


def scaled_dot(
    axes: tuple[Axes, Axes, Axes],
    lhs: Operand,
    rhs: Operand,
    dtype: np.dtype,
    sum_dtype: np.dtype,
    *,
    on_a_gpu: bool = False,
) -> jax.Array:
    """Returns the einsum that `axes` spell, in `dtype`.

    XLA picks an 8-bit kernel only for 8-bit operands, so the factors are applied afterwards.
    `sum_dtype` is what the kernel returns, and so what devices add up if they share the sum.
    """
    (a, b), (a_axes, b_axes, out_axes) = (lhs.values, rhs.values), axes
    if on_a_gpu:  # XLA would merge dots that share an operand, and then scale in a pass of its own.
        a, b = lax.optimization_barrier((a, b))
    shared = [name for name in a_axes if name in b_axes]
    summed, batch = ([name for name in shared if (name in out_axes) == kept] for kept in (0, 1))
    a_free, b_free = ([name for name in names if name not in shared] for names in axes[:2])
    numbers: Any = tuple(
        ([a_axes.index(name) for name in names], [b_axes.index(name) for name in names])
        for names in (summed, batch)
    )
    if a.dtype.itemsize > 1 or b.dtype.itemsize > 1:
        out = lax.dot_general(a.astype(BF16), b.astype(BF16), numbers, None, sum_dtype)
    elif a.dtype == jnp.int8:
        out = _integer_dot(a, b, numbers)
        if on_a_gpu and dtype == BF16 and out.dtype == jnp.int32:
            out = _through_fp16(out, math.prod(a.shape[axis] for axis in numbers[0][0]))
    else:
        out = lax.dot_general(a, b, numbers, None, sum_dtype)
    return _scale(arrange(out, (*batch, *a_free, *b_free), out_axes), axes, lhs, rhs, dtype)


def block_dot(
    axes: tuple[Axes, Axes, Axes],
    lhs: Operand,
    rhs: Operand,
    orders: Sequence[Sequence[int]],
    dtype: np.dtype,
    sum_dtype: np.dtype,
) -> jax.Array:
    """The same from the operands' `blocks`, whose axes came in these `orders`, for Blackwell."""
    batch = [name for name in axes[0] if name in axes[1] and name in axes[2]]
    sizes: dict[str, Any] = {}
    free, matrices = [], []
    for operand, names, order in zip((lhs, rhs), axes[:2], orders, strict=True):
        assert operand.blocks is not None
        sizes.update(zip(names, operand.values.shape, strict=True))
        kept = [names[axis] for axis in order if names[axis] in axes[2]]
        free += [name for name in kept if name not in batch]
        matrices.append(_as_matrices(operand.blocks, kept, batch, sizes))
    (a, a_scales), (b, b_scales) = matrices
    last, leading = (len(batch) + 1,), tuple(range(len(batch)))
    out = lax.scaled_dot(
        a,
        b,
        lhs_scale=a_scales,
        rhs_scale=b_scales,
        dimension_numbers=((last, last), (leading, leading)),
        preferred_element_type=sum_dtype,
    )
    out = out.reshape([sizes[name] for name in (*batch, *free)])
    return _scale(arrange(out, (*batch, *free), axes[2]), axes, lhs, rhs, dtype)


def _as_matrices(
    blocks: Blocks, names: Sequence[str], batch: Sequence[str], sizes: dict[str, Any]
) -> list[jax.Array]:
    """Returns the codes and a scale for each row's blocks, as (*batch, rows, summed)."""
    free = [name for name in names if name not in batch]
    rows = math.prod(sizes[name] for name in names[blocks.codes.ndim - 4 :])

    def arranged(x: jax.Array, dtype: Any) -> jax.Array:
        x = join_blocks(x)[..., :rows, :]
        length = x.shape[-1]
        x = x.reshape(*(sizes[name] for name in names), length)
        x = arrange(x, (*names, "summed"), (*batch, *free, "summed"))
        x = x.reshape(*x.shape[: len(batch)], math.prod(sizes[name] for name in free), length)
        return x.astype(dtype)

    scales = jnp.broadcast_to(blocks.scales, (*blocks.codes.shape[:-1], 1))
    return list(map(arranged, (blocks.codes, scales), blocks.dtypes))


def _integer_dot(a: jax.Array, b: jax.Array, numbers: Any) -> jax.Array:
    """A sum that could overflow an int32, such as one over many tokens, is taken in pieces."""
    summed, batch = numbers
    terms = math.prod(a.shape[axis] for axis in summed[0])
    if not isinstance(terms, int):  # A symbolic size may be any. bf16 holds an int8 exactly.
        return lax.dot_general(a.astype(BF16), b.astype(BF16), numbers, None, F32)
    if terms <= _INT32_TERMS:
        return lax.dot_general(a, b, numbers, None, jnp.int32)
    # A power of two, so that the pieces line up with the shards of a sharded sum.
    pieces = 1 << ((terms - 1) // _INT32_TERMS).bit_length()

    def split(x: jax.Array, summed: Sequence[int], batch: Sequence[int]) -> jax.Array:
        free = [axis for axis in range(x.ndim) if axis not in (*summed, *batch)]
        x = lax.collapse(x.transpose(*summed, *batch, *free), 0, len(summed))
        x = jnp.pad(x, [(0, -terms % pieces)] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(pieces, x.shape[0] // pieces, *x.shape[1:])

    kept = (0, *range(2, 2 + len(batch[0])))
    numbers = ((1,), (1,)), (kept, kept)
    a, b = map(split, (a, b), summed, batch)
    return lax.dot_general(a, b, numbers, None, jnp.int32).astype(F32).sum(0)


def _through_fp16(sums: jax.Array, terms: int) -> jax.Array:
    """Halves the bytes that a kernel's sums take, with three more bits than their bf16 result."""
    power = 2.0 ** ((terms * 127**2).bit_length() - 15)
    return (
        lax.optimization_barrier((sums.astype(F32) * (1 / power)).astype(FP16)).astype(F32) * power
    )


def _scale(
    out: jax.Array, axes: tuple[Axes, Axes, Axes], lhs: Operand, rhs: Operand, dtype: np.dtype
) -> jax.Array:
    factors = [
        arrange(operand.factor, names, axes[2])
        for operand, names in zip((lhs, rhs), axes[:2], strict=True)
        if operand.factor is not None
    ]
    return (out.astype(F32) * math.prod(factors) if factors else out).astype(dtype)


def arrange(x: jax.Array, names: Axes, wanted: Axes) -> jax.Array:
    """Reorders the axes of `x` as `wanted`, dropping and adding axes of size 1."""
    kept = [name for name in names if name in wanted]
    x = lax.squeeze(x, [i for i, name in enumerate(names) if name not in wanted])
    x = x.transpose([kept.index(name) for name in wanted if name in kept])
    return jnp.expand_dims(x, [i for i, name in enumerate(wanted) if name not in kept])
