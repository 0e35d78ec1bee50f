"""Dots, convolutions and ragged dots as hashable values that can be transposed and mapped.

A matmul's two backward matmuls are bilinear too, so a format that can run any `Bilinear` has
its derivatives of every order.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from autoprec._formats.matmul import Matmul
from autoprec._jax import Aval, DType, Primitive, swapped

Axes: TypeAlias = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Bilinear:
    """A function that is linear in each of its first two operands.

    Attributes:
        apply: `apply(operands, dtype, precision)` runs it, with a result in `dtype`.
        axes: Names for the axes of the two operands and the result, as in an einsum. An operand
            is summed over the axes that the result lacks.
        is_dot: Whether that einsum is the whole function.
        separate: Axes whose slices are unrelated problems, such as those that `vmap` adds.
    """

    apply: Callable[[Sequence[jax.Array], Any, Any], jax.Array]
    axes: tuple[Axes, Axes, Axes]
    is_dot: bool
    separate: Axes = ()

    @classmethod
    def of(cls, matmul: Matmul) -> Bilinear:
        """Returns the function that `matmul` computes."""
        written = _Written(matmul.primitive, tuple(matmul.params.items()), len(matmul.extra))
        numbers = matmul.params.get("dimension_numbers")
        ranks = [len(shape) for shape in matmul.shapes]
        if matmul.is_dot:
            return cls(written, _dot_axes(numbers, ranks), is_dot=True)
        if matmul.is_convolution:
            return cls(written, _convolution_axes(numbers), is_dot=False)
        numbers = matmul.params["ragged_dot_dimension_numbers"]
        return cls(written, _ragged_axes(numbers, ranks), is_dot=False)

    def summed(self, side: int) -> tuple[int, ...]:
        """Returns the positions of the axes of one operand that are summed over.

        They are in the same order for both operands, so that blocks along them line up.
        """
        names = self.axes[side]
        order = dict.fromkeys(self.axes[0] + names)
        return tuple(names.index(n) for n in order if n in names and n not in self.axes[2])

    def transposed(self, side: int, aval: Aval) -> Bilinear:
        """Returns the function with the result and the operand of type `aval` changing places."""
        return dataclasses.replace(
            self, apply=_Transposed(self.apply, side, aval), axes=exchange(self.axes, side)
        )

    def mapped(self, dims: tuple[int | None, ...]) -> Bilinear:
        """Returns the function mapped over `dims` of its operands, and axis 0 of its result."""
        name = f"mapped{len(self.separate)}"
        lhs, rhs, out = (
            axes if dim is None else (*axes[:dim], name, *axes[dim:])
            for axes, dim in zip(self.axes, (*dims[:2], 0), strict=True)
        )
        separate = (*self.separate, name)
        return Bilinear(_Mapped(self.apply, dims), (lhs, rhs, out), self.is_dot, separate)


def exchange(triple: tuple[Any, Any, Any], side: int) -> tuple[Any, Any, Any]:
    """Swaps what describes the result with what describes one operand, as transposing does."""
    lhs, rhs, out = triple
    return (out, rhs, lhs) if side == 0 else (lhs, out, rhs)


def sharded_like(aval: Aval, fn: Callable[..., Any]) -> Callable[..., Any]:
    """Leaves the shardings inside `fn` to the compiler, and gives its results that of `aval`."""
    explicit = aval.sharding.mesh.explicit_axes
    if not explicit:
        return fn
    return jax.sharding.auto_axes(fn, axes=explicit, out_sharding=aval.sharding)


@dataclasses.dataclass(frozen=True)
class _Written:
    primitive: Primitive
    params: tuple[tuple[str, Any], ...]
    num_extra: int

    def __call__(self, operands: Sequence[jax.Array], dtype: DType, precision: Any) -> jax.Array:
        params = dict(self.params, preferred_element_type=np.dtype(dtype), precision=precision)
        return self.primitive.bind(*operands[: 2 + self.num_extra], **params)


@dataclasses.dataclass(frozen=True)
class _Transposed:
    apply: Callable[..., jax.Array]
    side: int
    aval: Aval

    def __call__(self, operands: Sequence[jax.Array], dtype: DType, precision: Any) -> jax.Array:
        cotangent = operands[self.side]

        def linear(x: jax.Array) -> jax.Array:
            return self.apply(swapped(operands, {self.side: x}), cotangent.dtype, precision)

        return jax.linear_transpose(linear, self.aval)(cotangent)[0].astype(dtype)


@dataclasses.dataclass(frozen=True)
class _Mapped:
    apply: Callable[..., jax.Array]
    dims: tuple[int | None, ...]

    def __call__(self, operands: Sequence[jax.Array], dtype: DType, precision: Any) -> jax.Array:
        return jax.vmap(lambda *xs: self.apply(xs, dtype, precision), self.dims)(*operands)


def _dot_axes(numbers: Any, ranks: Sequence[int]) -> tuple[Axes, Axes, Axes]:
    def names(side: int, free: str) -> Axes:
        summed, batch = numbers[0][side], numbers[1][side]
        known = {axis: f"k{i}" for i, axis in enumerate(summed)}
        known |= {axis: f"b{i}" for i, axis in enumerate(batch)}
        return tuple(known.get(axis, f"{free}{axis}") for axis in range(ranks[side]))

    lhs, rhs = names(0, "m"), names(1, "n")
    batch = (lhs[axis] for axis in numbers[1][0])
    return lhs, rhs, (*batch, *(name for name in lhs + rhs if name[0] in "mn"))


def _convolution_axes(numbers: Any) -> tuple[Axes, Axes, Axes]:
    def names(spec: Sequence[int], first: str, second: str, spatial: str) -> Axes:
        ordered = (first, second, *(f"{spatial}{i}" for i in range(len(spec) - 2)))
        return tuple(ordered[spec.index(axis)] for axis in range(len(spec)))

    return (
        names(numbers.lhs_spec, "m", "k", "image"),
        names(numbers.rhs_spec, "n", "k", "window"),
        names(numbers.out_spec, "m", "n", "map"),
    )


def _ragged_axes(numbers: Any, ranks: Sequence[int]) -> tuple[Axes, Axes, Axes]:
    lhs, rhs, out = _dot_axes(numbers.dot_dimension_numbers, ranks)
    if lhs[numbers.lhs_ragged_dimensions[0]].startswith("k"):
        return lhs, rhs, ("group", *out)
    groups = [rhs[axis] for axis in numbers.rhs_group_dimensions]
    return lhs, rhs, tuple(name for name in out if name not in groups)
