"""Moments in 8 bits: blocks of neighbours, each on the finest grid that spans its values.

A grid is float32's with 2 to 5 bits of mantissa, so a value's error is relative to itself and not
to its block's largest. Grids are fixed, so a value that stays put is not rounded again. Rounding is
stochastic, so a decay of 0.999 does not stall.

A block with no negative value, as of second moments, has 255 steps and spans up to 2**63. What lies
below those rises to the lowest, and never becomes zero. Other blocks have 127 steps and a sign, and
span the root of that. What lies below those becomes zero. Either way a step can only shrink.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from autoprec import _jax
from autoprec._jax import Array
from autoprec._policy.dtypes import F32
from autoprec._training import rounding

SMALL = 4096  # A moment with fewer elements stays in float32.
_LENGTH, _SHORTEST = 64, 16
_FINEST, _COARSEST = 18, 21  # How many bits of a float32 a grid drops.
_NAN = 0x7FC00000


class Blocks(NamedTuple):
    """One moment in 8 bits.

    Attributes:
        codes: An int8 for each element.
        grids: A uint16 for each block, with the same axes. From its highest bit: whether codes have
            a sign, two for how coarse the grid is, and the place of the block's top on that grid.
    """

    codes: Any
    grids: Any


def is_blocks(node: Any) -> bool:
    """Orbax restores one as a dict, if it is given no target."""
    if isinstance(node, Mapping) and {*node} == {*Blocks._fields}:
        return [getattr(x, "dtype", None) for x in jax.tree.leaves(node)] == [jnp.int8, jnp.uint16]
    return isinstance(node, Blocks)


def unpacked(tree: Any) -> Any:
    """Returns a tree with a float32 array in place of all its `Blocks`."""

    def unpack(node: Any) -> Any:
        parts = Blocks(**node) if isinstance(node, Mapping) else node
        return jax.tree.map(_unpack, *parts)  # NNX boxes each array.

    return jax.tree.map(lambda x: unpack(x) if is_blocks(x) else x, tree, is_leaf=is_blocks)


def packed(moment: Any, seed: Array, like: Blocks | None = None) -> Blocks:
    """Returns a moment in blocks, which are cut as those of `like` are."""
    [x], box = jax.tree.flatten(moment)
    counts = jax.tree.leaves(like.grids)[0].shape if like else _counts(x.shape)
    return Blocks(*(jax.tree.unflatten(box, [part]) for part in _pack(x, seed, counts)))


def _counts(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns how many blocks lie along each axis. They divide the last axis that they can."""
    lengths = [max(n for n in range(1, _LENGTH + 1) if size % n == 0) for size in shape]
    axis = max(range(len(shape)), key=lambda i: (min(lengths[i], _LENGTH // 2), i))
    if lengths[axis] < _SHORTEST:
        axis = max(range(len(shape)), key=shape.__getitem__)
        lengths[axis] = shape[axis]
    return tuple(size // lengths[i] if i == axis else size for i, size in enumerate(shape))


def _pack(x: Array, seed: Array, counts: tuple[int, ...]) -> tuple[Array, Array]:
    def run(x: Array, seed: Array) -> tuple[Array, Array]:
        blocks, axis = _in_blocks(x.astype(F32), counts)
        noise = rounding.uniform(seed, x.shape).reshape(blocks.shape)
        sizes = jnp.minimum(lax.bitcast_convert_type(blocks, jnp.int32) & 0x7FFFFFFF, _NAN)
        signed = (blocks < 0).any(axis, keepdims=True)
        steps = jnp.where(signed, jnp.int32(127), jnp.int32(255))
        largest = sizes.max(axis, keepdims=True)

        def floor(shift: Any) -> Array:
            """The place on a grid below the lowest that a code can name."""
            return -(-largest >> shift) - steps

        # What no grid would reach has no say in the choice.
        counted = (sizes > 0) & (~signed | (sizes >> _COARSEST > floor(_COARSEST)))
        least = jnp.where(counted, sizes, largest).min(axis, keepdims=True)
        misses = (jnp.int32(least >> n <= floor(n)) for n in range(_FINEST, _COARSEST))
        shift = functools.reduce(jnp.add, misses) + _FINEST
        codes = ((sizes + (noise * 2**24).astype(jnp.int32) % (1 << shift)) >> shift) - floor(shift)
        codes = jnp.where(sizes > 0, jnp.maximum(codes, jnp.int32(~signed)), 0)
        codes |= jnp.int32(blocks < 0) << 7
        grids = jnp.int32(signed) << 15 | (shift - _FINEST) << 13 | floor(shift) + steps
        codes = lax.bitcast_convert_type(codes.astype(jnp.uint8), jnp.int8)
        return codes.reshape(x.shape), grids.astype(jnp.uint16).reshape(counts)

    return _placed(run, x, x.shape, counts)(x, seed)


def _unpack(codes: Array, grids: Array) -> Array:
    def run(codes: Array, grids: Array) -> tuple[Array]:
        blocks, axis = _in_blocks(lax.bitcast_convert_type(codes, jnp.uint8), grids.shape)
        blocks, grid = blocks.astype(jnp.int32), jnp.expand_dims(grids.astype(jnp.int32), axis)
        steps = 255 >> (grid >> 15)
        places = (grid & 0x1FFF) - steps + (blocks & steps)
        bits = jnp.where(blocks & steps, places << (_FINEST + (grid >> 13 & 3)), 0)
        sizes = lax.bitcast_convert_type(bits, F32)
        return (jnp.where(blocks > steps, -sizes, sizes).reshape(codes.shape),)

    return _placed(run, codes, codes.shape)(codes, grids)[0]


def _in_blocks(x: Array, counts: tuple[int, ...]) -> tuple[Array, int]:
    """Returns `x` with a new axis that runs along each block, and that axis."""
    axis = next((i for i, size in enumerate(x.shape) if size != counts[i]), x.ndim - 1)
    return x.reshape(*counts[: axis + 1], -1, *counts[axis + 1 :]), axis + 1


def _placed(fn: Callable[..., Any], like: Array, *shapes: tuple[int, ...]) -> Callable[..., Any]:
    """Returns `fn` such that its results, of these shapes, are sharded as `like` is."""
    typed = jax.typeof(like).sharding
    if explicit := typed.mesh.explicit_axes:
        shardings = tuple(_jax.fitted(typed, shape) for shape in shapes)
        return jax.sharding.auto_axes(fn, axes=explicit, out_sharding=shardings)
    if _jax.is_tracer(like):
        return fn
    where = like.sharding if getattr(like, "committed", False) else None
    return jax.jit(fn, out_shardings=tuple(_jax.fitted(where, shape) for shape in shapes))
