"""Puts an attention's arrays in the layout that kernels take: by batch, position and head."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from autoprec import _jax
from autoprec._facts.layouts import Axis, axes_of
from autoprec._jax import Array, Some
from autoprec._passes.attention import band
from autoprec._passes.attention.masks import Masks
from autoprec._passes.attention.roles import Roles, Side
from autoprec._passes.attention.softmax import Softmax
from autoprec._policy.dtypes import F32, FP16, FP16_MAX

TILE = 128  # How many queries a kernel takes at a time.


class Kernel:
    """The layouts in which a kernel takes one attention. It may have any number of batch axes.

    Attributes:
        roles: What its axes are.
        softmax: What it computes.
        dtype: That of the kernel's operands.
        result: The dtype of the attention's result.
        masks: The masks and biases, by batch, head and query.
        reach: The window that the masks keep within, whatever the inputs are.
        heads: The axes that are merged into heads. Keys and values repeat along all but the first.
        queries: Those that are merged into queries, as an image's two are.
        width: The size of a head, which is that of the wider of the queries and the values.
    """

    def __init__(self, roles: Roles, softmax: Softmax, masks: Masks, *dtypes: np.dtype) -> None:
        """Takes the dtype of the kernel's operands, and that of the attention's result."""
        self.roles, self.softmax, (self.dtype, self.result) = roles, softmax, dtypes
        q, k, v = roles.operands
        self.reach = band.reach_of(masks.band, size(roles.keys))
        self.queries = [roles.queries]
        if roles.keys[1:] or (roles.queries.size < TILE and self.reach == band.Reach()):
            lone = (a for a in roles.heads if a not in k.varying | v.varying)
            merged = {roles.queries, *filter(roles.flow.keeps_apart, lone)}
            # A mask that is the same for all of a group of heads stays the smaller that way.
            terms = [*masks.hiding, *masks.biases]
            if roles.keys[1:] or not terms or roles.queries not in masks.varying(terms):
                self.queries = [axis for axis in q.axes if axis in merged]
                self.queries += merged.difference(self.queries)
        self.heads = [axis for axis in roles.heads if axis not in self.queries]
        self._shared = [axis for axis in self.heads if axis in k.varying | v.varying]
        self.width = max(size(q.features), size(v.features))
        self.order = [*roles.batch, *self.heads, *self.queries]
        self.masks = masks.given((), self.order)

    @property
    def lengths(self) -> tuple[int, int]:
        """How many queries and keys there are."""
        return size(self.queries), size(self.roles.keys)

    @property
    def factors(self) -> list[tuple[Side, int]]:
        """The arrays that scale the scores, each with its power."""
        terms = (term for term in self.softmax.terms if term.kind == "factor")
        return [(Side(self.roles, term.atom, term.layout), int(term.number)) for term in terms]

    def operands(self, xs: Sequence[Array]) -> list[jax.Array]:
        """Returns the queries, keys and values, merely moved and cast."""
        pairs = enumerate(self.roles.operands)
        found = [self._arranged(side, i, xs).astype(self.dtype) for i, side in pairs]
        return [*_jax.varying_alike(*found, *xs)[:3]]  # Each device may have a mask of its own.

    def as_operands(self, grads: Some) -> list[jax.Array | None]:
        """Returns gradients for `operands` that give their inputs these gradients."""
        found: list[jax.Array | None] = []
        for i, position in enumerate(self.roles.operand_inputs):
            if position not in grads:
                found.append(None)
                continue
            xs = [grads.get(n) for n in range(len(self.roles.open.invars))]
            x = self._arranged(self.roles.operands[i], i, xs)
            copies = self.roles.result.aval.mat.varying - jax.typeof(x).mat.varying
            repeats = x.size // grads[position].size * jax.lax.axis_size(tuple(copies))
            found.append((x / repeats).astype(self.dtype))
        return found

    def prepared(self, operands: Sequence[Array], xs: Sequence[Array]) -> list[jax.Array]:
        """Returns the operands with equally wide heads, and any learned scale in the queries."""
        q, k, v = operands
        for side, power in self.factors:
            q = q.astype(F32) * self._arranged(side, 0, xs).astype(F32) ** power
            q = jnp.clip(q, -FP16_MAX, FP16_MAX) if self.dtype == FP16 else q
        return [padded(x.astype(self.dtype), {-1: self.width}) for x in (q, k, v)]

    def by_row(self, x: jax.Array) -> jax.Array:
        """Returns an array with a dimension for each axis in `order`, by batch, head and query."""
        return _merged(x, [*([axis] for axis in self.roles.batch), self.heads, self.queries], 1)

    def by_score(self, x: jax.Array) -> jax.Array:
        """Returns the same for one that has the keys last."""
        keys = [Axis(None, self.lengths[1])]
        groups = [*([axis] for axis in self.roles.batch), self.heads, self.queries, keys]
        return _merged(x, groups, 2)

    def finish(self, out: jax.Array) -> jax.Array:
        """Returns the attention's result, given the kernel's."""
        held, placed = self._result_axes()
        out = out[..., : size(self.roles.operands[2].features)].reshape([a.size for a in held])
        out = out.transpose(list(map(held.index, placed))).astype(self.result)
        return self._moved(out.reshape(self.roles.second.outvars[0].aval.shape))

    def unarrange(self, result: jax.Array) -> jax.Array:
        """Returns the attention's result in the kernel's layout."""
        held, placed = self._result_axes()
        if self.softmax.result is not self.roles.result:
            aval = self.roles.second.outvars[0].aval.update(dtype=result.dtype)
            [result] = jax.vjp(self._moved, _jax.zeros(aval))[1](result)
        out = result.reshape([a.size for a in placed]).transpose(list(map(placed.index, held)))
        out = out.reshape(
            *out.shape[: len(self.roles.batch)], self.lengths[0], size(self.heads), -1
        )
        return padded(out, {-1: self.width}).astype(self.dtype)

    def dead_rows(self, v: jax.Array) -> jax.Array:
        """Returns the result of a row whose weights are all equal, or all zero."""
        mean = v.astype(F32).mean(-3, keepdims=True).astype(v.dtype)
        mean = padded(repeated(mean, size(self.heads) // v.shape[-2]), {-1: self.width})
        return mean if self.softmax.dead == "mean" else jnp.zeros_like(mean)

    def _result_axes(self) -> tuple[list[Axis], list[Axis]]:
        """Returns the axes of the kernel's result, and those of the second dot's."""
        roles = self.roles
        held = [*roles.batch, *self.queries, *self.heads, *roles.operands[2].features]
        return held, axes_of(roles.mixed_layout)

    def _moved(self, out: jax.Array) -> jax.Array:
        """Runs any moves between the second dot and a late division by the sum."""
        roles = self.roles
        moves = _jax.assemble(roles.second.outvars, [self.softmax.result], roles.open.eqns)
        out = _jax.typed_like(out, roles.second.outvars[0].aval)
        [out] = _jax.evaluate(moves, [out], lambda eqn, args: roles.bind(eqn, *args))
        return _jax.typed_like(out, roles.result.aval)

    def _arranged(self, side: Side, operand: int, xs: Sequence[Array]) -> jax.Array:
        roles = self.roles
        middle = [roles.keys, self._shared] if operand else [self.queries, self.heads]
        groups = [*([axis] for axis in roles.batch), *middle, side.features]
        return _merged(
            side(xs, [axis for group in groups for axis in group], {}), groups, len(groups)
        )


def padded(x: jax.Array, sizes: dict[int, int]) -> jax.Array:
    """Returns `x` with zeros at the end of some dimensions, which count from the last."""
    widths = [(0, sizes.get(i, n) - n) for i, n in enumerate(x.shape, -x.ndim)]
    return jnp.pad(x, widths) if any(high for _, high in widths) else x


def repeated(x: jax.Array, times: int) -> jax.Array:
    """Returns `x` with each head repeated. `jnp.repeat` refuses a sharded axis."""
    *rest, width = x.shape
    return jnp.broadcast_to(x[..., None, :], (*rest, times, width)).reshape(*rest[:-1], -1, width)


def size(group: Sequence[Axis]) -> int:
    return math.prod(axis.size for axis in group)


def _merged(x: jax.Array, groups: Sequence[Sequence[Axis]], whole: int) -> jax.Array:
    """Returns `x` with a dimension for each group. Only the last `whole` must have full size."""
    sizes, spread, shape = iter(x.shape), [], []
    for i, group in enumerate(groups):
        held = [next(sizes) for _ in group]
        if math.prod(held) > 1 or i >= len(groups) - whole:
            held = [axis.size for axis in group]
        spread += held
        shape.append(math.prod(held))
    return jnp.broadcast_to(x, spread).reshape(shape)
