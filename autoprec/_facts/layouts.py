"""Names for the axes of an array, and the blocks that can be cut along them.

A reshape merges and splits dimensions, so a dimension holds any number of axes, major first.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import lax


class Axis(NamedTuple):
    """The part `(index // stride) % size` of dimension `dim` of the array that is being followed.

    An axis whose `dim` is None has no name, and only fills up a shape.
    """

    dim: int | None
    size: int
    stride: int = 1

    def split(self, minor: int) -> tuple["Axis", "Axis"]:
        """Returns two axes that make up this one. The second has the size `minor`."""
        stride = 1 if self.dim is None else self.stride * minor
        return Axis(self.dim, self.size // minor, stride), self._replace(size=minor)


class Span(NamedTuple):
    """A stretch of one axis. `start` may be traced."""

    start: Any
    size: int


Layout: TypeAlias = tuple[tuple[Axis, ...], ...]
Block: TypeAlias = Mapping[Axis, Span]


def unnamed(shape: Sequence[int]) -> Layout:
    """Returns the layout of an array with no named axis."""
    return tuple((Axis(None, size),) if size != 1 else () for size in shape)


def named(shape: Sequence[int]) -> Layout:
    """Returns the layout that gives each dimension one axis, or none if its size is 1."""
    return tuple((Axis(dim, size),) if size != 1 else () for dim, size in enumerate(shape))


def axes_of(layout: Iterable[tuple[Axis, ...]]) -> list[Axis]:
    """Returns the named axes, major first."""
    return [axis for dim in layout for axis in dim if axis.dim is not None]


def only(layout: Iterable[Iterable[Axis]], kept: Collection[Axis]) -> Layout:
    """Returns `layout` with no names but those in `kept`."""

    def merged(dim: Iterable[Axis]) -> tuple[Axis, ...]:
        out: list[Axis] = []
        for axis in dim:
            if axis.dim is not None and axis in kept:
                out.append(axis)
            else:
                before = out.pop().size if out and out[-1].dim is None else 1
                out.append(Axis(None, before * axis.size))
        return tuple(out)

    return tuple(map(merged, layout))


def divided(layout: Layout, axis: Axis, minor: int) -> Layout:
    """Returns `layout` with `axis` split in two."""
    return tuple(
        tuple(part for a in dim for part in (a.split(minor) if a == axis else (a,)))
        for dim in layout
    )


def reshaped(layout: Layout, shape: Sequence[int]) -> Layout | tuple[Axis, int]:
    """Returns the layout after a reshape.

    If a named axis is in the way, returns it with the minor size at which a split would help,
    which is 0 if none would.
    """
    [left] = map(list, only([[axis for dim in layout for axis in dim]], axes_of(layout)))
    out = []
    for size in shape:
        dim = []
        while size > 1:
            axis = left.pop(0)
            if size % axis.size:
                minor = 0 if axis.size % size else axis.size // size
                if axis.dim is not None:
                    return axis, minor
                if not minor:
                    return left[0], 0
                axis, rest = axis.split(minor)
                left.insert(0, rest)
            dim.append(axis)
            size //= axis.size
        out.append(tuple(dim))
    return tuple(out)


def shape_of(layout: Layout, block: Block) -> tuple[int, ...]:
    """Returns the shape of one block of an array."""
    return tuple(math.prod(block.get(axis, axis).size for axis in dim) for dim in layout)


def take(array: Any, layout: Layout, block: Block) -> Any:
    """Returns one block of an array."""
    if not any(axis in block for axis in axes_of(layout)):
        return array
    whole, starts, sizes = _window(layout, block)
    array = jnp.reshape(array, whole)
    if all(isinstance(start, int) for start in starts):
        piece = lax.slice(array, starts, [a + b for a, b in zip(starts, sizes, strict=True)])
    else:
        piece = lax.dynamic_slice(array, _alike(starts), sizes, allow_negative_indices=False)
    return piece.reshape(shape_of(layout, block))


def put(array: Any, piece: Any, layout: Layout, block: Block) -> Any:
    """Returns `array` with `piece` in place of one block."""
    if piece.shape == array.shape:
        return piece
    whole, starts, sizes = _window(layout, block)
    updated = lax.dynamic_update_slice(
        array.reshape(whole), piece.reshape(sizes), _alike(starts), allow_negative_indices=False
    )
    return updated.reshape(array.shape)


def _window(layout: Layout, block: Block) -> tuple[list[int], list[Any], list[int]]:
    """Returns a shape in which the block is a slice, and that slice's starts and sizes."""
    axes = [axis for dim in only(layout, block) for axis in dim or (Axis(None, 1),)]
    spans = [block.get(axis, Span(0, axis.size)) for axis in axes]
    return [a.size for a in axes], [s.start for s in spans], [s.size for s in spans]


def _alike(starts: Sequence[Any]) -> list[Any]:
    return [jnp.asarray(start, jnp.int32) for start in starts]
