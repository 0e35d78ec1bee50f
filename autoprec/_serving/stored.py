"""A weight as it is stored, and what a move does to it. Nothing here widens more than it must."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from autoprec import _jax
from autoprec._formats.bilinear import sharded_like
from autoprec._jax import Array, Eqn
from autoprec._policy import safety
from autoprec._policy.dtypes import F32
from autoprec._serving.codes import Packing
from autoprec._serving.moves import sources

# The parameters that spell the sizes of a move's operand, and of its result.
_OPERAND_SIZES, _RESULT_SIZES = ("limit_indices", "slice_sizes"), ("new_sizes", "shape")


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["values", "scales"],
    meta_fields=["rounded", "dtype", "packing", "last", "pending", "reason"],
)
@dataclasses.dataclass(frozen=True)
class Stored:
    """An array that holds `values * scales`.

    Attributes:
        values: In 16 or 8 bits, or packed.
        scales: None if the values need none.
        rounded: The 16-bit dtype that the product is rounded to.
        dtype: The dtype that the program sees.
        packing: How 4-bit values are laid out.
        last: How its last axes are yet to be transposed, since a dot reads them in place. It counts
            from the end, so it holds for a row too.
        pending: The moves that follow, each with the index of its result. They cut through groups.
        reason:        reason: Why it has more bits than were asked for, if it has.
    """

    values: Any
    scales: Any
    rounded: np.dtype
    dtype: np.dtype
    packing: Packing | None = None
    last: tuple[int, ...] = ()
    pending: tuple[tuple[Eqn, int], ...] = ()
    reason: str = ""

    @property
    def order(self) -> list[int]:
        """For each axis of the array, that of `values`, if no move is pending."""
        rank = self.values.ndim
        return [*range(rank - len(self.last)), *(axis + rank for axis in self.last)]

    def in_order(self, order: Sequence[int]) -> "Stored":
        """Returns the array whose axes are these of `values`."""
        last = itertools.dropwhile(lambda pair: pair[0] == pair[1], enumerate(order))
        return dataclasses.replace(self, last=tuple(axis - len(order) for _, axis in last))

    def unscaled(self) -> "Stored":
        """Returns the same array as plain 16-bit values."""
        values = self.values
        if self.packing:
            aval, shape = jax.typeof(values), self.packing.shape(values.shape)
            aval = aval.update(shape=shape, sharding=_jax.fitted(aval.sharding, shape))
            values = sharded_like(aval, self.packing.unpack)(values, self.scales)
        elif self.scales is not None:
            values = values.astype(F32) * self.scales
        values = lax.transpose(values.astype(self.rounded), self.order)
        for eqn, index in self.pending:
            values = _jax.bind(eqn, [values])[index]
        return Stored(values, None, self.rounded, self.dtype, reason=self.reason)

    def settled(self) -> "Stored":
        """Returns the same array with its parts' axes in order. Only `repacked` can read 4 bits."""
        return jax.tree.map(lambda x: lax.transpose(x, self.order), self).in_order(())

    def repacked(self, axis: int) -> "Stored":
        """Returns a settled array whose groups run along `axis` with that last again."""
        order = np.argsort([*np.delete(range(self.values.ndim), axis), axis]).tolist()
        return jax.tree.map(lambda x: jnp.moveaxis(x, axis, -1), self).in_order(order)

    @property
    def grouped(self) -> int:
        """The axis of the array that 4-bit groups run along."""
        return self.order.index(self.values.ndim - 1)

    def deferring(self, eqn: Eqn) -> list["Stored"]:
        """Returns the results of a move, which is left until they are read."""
        results = range(len(eqn.outvars))
        return [dataclasses.replace(self, pending=(*self.pending, (eqn, i))) for i in results]


def array(x: Any) -> Array:
    """Returns a value as the program would have it."""
    return x.unscaled().values.astype(x.dtype) if isinstance(x, Stored) else x


def move(eqn: Eqn, x: Stored, indices: Sequence[Array]) -> list[Stored]:
    """Returns the results of an op that only takes elements of `x`."""
    name, is_gathered = eqn.primitive.name, safety.has(eqn, safety.GATHERS)
    if name == "pvary":
        return [jax.tree.map(lambda part: _jax.bind(eqn, [part])[0], x)]
    # Explicit shardings forbid the slices below, and another device may have other scales.
    is_typed = bool(eqn.outvars[0].aval.sharding.mesh.explicit_axes)
    if name == "transpose" and not x.pending:
        return [x.in_order([x.order[axis] for axis in eqn.params["permutation"]])]
    if x.packing:
        if results := not x.pending and not is_typed and _packed(eqn, x, indices):
            return results
        if not indices and not is_gathered:
            return x.deferring(eqn)
    x = x.unscaled() if x.packing or is_typed or is_gathered else x.settled()
    if x.scales is None or name == "sharding_constraint":
        return [dataclasses.replace(x, values=y) for y in _jax.bind(eqn, [x.values, *indices])]

    def compact(scales: jax.Array) -> jax.Array:
        for axis, group in enumerate(sources(eqn)):
            if group and scales.shape[axis] and all(x.scales.shape[i] == 1 for i in group):
                scales = lax.slice_in_dim(scales, 0, 1, axis=axis)
        return scales

    # The scales carry what a gather gives out of bounds. XLA never stores their broadcast.
    values = _jax.bind(eqn, [x.values, *indices], **_filled(eqn))
    scales = _jax.bind(eqn, [jnp.broadcast_to(x.scales, x.values.shape), *indices])
    pairs = zip(values, scales, strict=True)
    return [dataclasses.replace(x, values=v, scales=compact(s)) for v, s in pairs]


def _packed(eqn: Eqn, x: Stored, indices: Sequence[Array]) -> list[Stored]:
    """Moves bytes and scales alike, if the groups stay whole and in order. Otherwise gives none."""
    assert x.packing
    params, before = eqn.params, eqn.invars[0].aval.shape
    old, groups = x.grouped, list(map(list, sources(eqn)))
    along = [new for new, group in enumerate(groups) if old in group]
    if len(along) != 1 or groups[new := along[0]] != [old]:
        return []
    joins = safety.has(eqn, safety.GATHERS) and not x.packing.padding
    resized = any(var.aval.shape[new] != before[old] for var in eqn.outvars) and not joins
    reverses = eqn.primitive is lax.rev_p and old in params["dimensions"]
    points = old in getattr(params.get("dimension_numbers"), "start_index_map", ())
    splits = eqn.primitive is lax.split_p and params["axis"] == old
    if resized or reverses or points or splits or params.get("sharding") is not None:
        return []

    def bind(part: Array, **changed: Any) -> list[Array]:
        for names, axis in ((_OPERAND_SIZES, old), (_RESULT_SIZES, new)):
            for name in params.keys() & names:
                changed[name] = tuple(_jax.swapped(params[name], {axis: part.shape[old]}))
        return _jax.bind(eqn, [part, *indices], **changed)

    x = x.settled()
    pairs = zip(bind(x.values, **_filled(eqn)), bind(x.scales), strict=True)
    return [dataclasses.replace(x, values=v, scales=s).repacked(new) for v, s in pairs]


def _filled(eqn: Eqn) -> dict[str, int]:
    return {"fill_value": 1} if "fill_value" in eqn.params else {}
