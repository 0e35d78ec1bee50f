"""Turns an attention into a call with the signature of `jax.nn.dot_product_attention`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from autoprec import _jax
from autoprec._facts.layouts import Axis, axes_of
from autoprec._jax import Array
from autoprec._passes.attention.masks import Masks
from autoprec._passes.attention.roles import Roles, Side
from autoprec._passes.attention.softmax import MASKED, Softmax
from autoprec._policy.dtypes import F32, FP16


class Call(NamedTuple):
    """The arguments of a kernel. The arrays may have several batch dimensions, or none.

    Attributes:
        arrays: The queries, keys, values, bias and mask. The last two may be None.
        options: Those of `scale`, `is_causal` and `local_window_size` that apply.
        dead: The rows whose result is the mean of the values instead, or None.
        safe: Whether the kernel computes what the program does, for these arrays.
    """

    arrays: tuple[Any, ...]
    options: dict[str, Any]
    dead: Any
    safe: Any


class Kernel:
    """The layouts in which a kernel takes one attention.

    Attributes:
        batch: The axes that become batch dimensions.
        heads: The axes that are merged into heads. Keys and values repeat along all but the first.
        width: The size of a head, which is that of the wider of the queries and the values.
        masks: The masks and biases, by batch, head, query and key.
    """

    def __init__(self, roles: Roles, softmax: Softmax, dtype: np.dtype, result: np.dtype) -> None:
        """The kernel's operands have `dtype`, and the attention's result has `result`."""
        self._roles, self._softmax, self._dtype, self._result = roles, softmax, dtype, result
        q, k, v = roles.operands
        self.batch = [axis for axis in roles.others if axis in k.varying | v.varying]
        self._shared = []
        if self.batch:  # Any choice is right. This one usually needs no transpose.
            last = self.batch[-1]
            if last.dim or len(self.batch) > 1 or last in q.axes[q.axes.index(roles.queries) :]:
                self._shared = [self.batch.pop()]
        self.heads = self._shared + [a for a in roles.others if a not in self.batch + self._shared]
        self.width = max(_size(q.features), _size(v.features))
        self.masks = Masks(roles, softmax, [*self.batch, *self.heads, roles.queries, *roles.keys])

    def needs_no_mask(self, *, two_sided: bool) -> bool:
        """Returns whether the options say it all, with no mask or bias."""
        masks = self.masks
        return masks.constant(masks.biases) and self._options(two_sided)[1] and masks.band.plain

    def call(self, xs: Sequence[Array], *, two_sided: bool) -> Call:
        """Returns the arguments for a kernel that may or may not take a window on both sides."""
        roles, masks, dtype = self._roles, self.masks, self._dtype
        q, k, v = self._operands(xs)
        options, covered = self._options(two_sided)
        only_hides = masks.constant(masks.biases) and masks.band.plain
        if self.needs_no_mask(two_sided=two_sided):
            return Call((q, k, v, None, None), options, None, True)

        visible, offsets, dead, bias = masks.visible(xs, {}), masks.offsets(xs, {}), None, None
        top, ordinary = masks.top(visible, offsets)
        if self._softmax.averages and not covered:
            dead = ~visible.any(-1, keepdims=True)
            visible, top, ordinary = visible | dead, jnp.where(dead, 0, top), ordinary | dead
        # A kernel adds a large number to a hidden score, where the program may have replaced it.
        large = 2.0**15 if dtype == FP16 else 2.0**40
        norms = (jnp.square(x.astype(F32)).sum(-1).max() for x in jax.lax.stop_gradient((q, k)))
        safe = ordinary.all() & (jnp.sqrt(math.prod(norms)) * options["scale"] < large / 4)
        if only_hides:
            visible = functools.reduce(lambda seen, x: seen & (x > MASKED), offsets, visible)
            visible = visible if dead is None else visible | dead
        else:  # 16 bits are exact enough only near 0, so that is where the largest bias goes.
            bias = jnp.where(visible, jnp.maximum(sum(offsets) - top, -large), 0).astype(dtype)
        mask = None if covered or not (masks.masks or only_hides) else visible
        groups = [*([axis] for axis in self.batch), self.heads, [roles.queries], roles.keys]
        bias, mask = (x if x is None else _merged(x, groups, 2) for x in (bias, mask))
        dead = dead if dead is None else _merged(dead, groups, 0).swapaxes(-2, -3)
        return Call((q, k, v, bias, mask), options, dead, safe)

    def finish(self, call: Call, out: jax.Array) -> jax.Array:
        """Returns the attention's result, given the kernel's."""
        if call.dead is not None:
            mean = call.arrays[2].astype(F32).mean(-3, keepdims=True).astype(out.dtype)
            out = jnp.where(call.dead, repeated(mean, out.shape[-2] // mean.shape[-2]), out)
        held, placed = self._result_axes()
        out = out[..., : _size(self._roles.operands[2].features)].reshape([a.size for a in held])
        out = out.transpose(list(map(held.index, placed))).astype(self._result)
        return self._moved(out.reshape(self._roles.second.outvars[0].aval.shape))

    def unarrange(self, result: jax.Array) -> jax.Array:
        """Returns the attention's result in the kernel's layout."""
        held, placed = self._result_axes()
        if self._softmax.result is not self._roles.result:
            aval = self._roles.second.outvars[0].aval.update(dtype=result.dtype)
            [result] = jax.vjp(self._moved, _jax.zeros(aval))[1](result)
        out = result.reshape([a.size for a in placed]).transpose(list(map(placed.index, held)))
        out = out.reshape(*out.shape[: len(self.batch) + 1], _size(self.heads), -1)
        return padded(out, {-1: self.width})

    def _result_axes(self) -> tuple[list[Axis], list[Axis]]:
        """Returns the axes of the kernel's result, and those of the second dot's."""
        roles = self._roles
        held = [*self.batch, roles.queries, *self.heads, *roles.operands[2].features]
        return held, axes_of(roles.mixed_layout)

    def _moved(self, out: jax.Array) -> jax.Array:
        """Runs any moves between the second dot and a late division by the sum."""
        roles = self._roles
        moves = _jax.assemble(roles.second.outvars, [self._softmax.result], roles.open.eqns)
        out = _jax.typed_like(out, roles.second.outvars[0].aval)
        [out] = _jax.evaluate(moves, [out], lambda eqn, args: roles.bind(eqn, *args))
        return _jax.typed_like(out, roles.result.aval)

    def _operands(self, xs: Sequence[Array]) -> list[jax.Array]:
        roles, arrays = self._roles, []
        for i, operand in enumerate(roles.operands):
            middle = [roles.keys, self._shared] if i else [[roles.queries], self.heads]
            groups = [*([axis] for axis in self.batch), *middle, operand.features]
            order = [axis for group in groups for axis in group]
            x = operand(xs, order, {})
            for term in self._softmax.terms:
                if term.kind == "factor" and not i:
                    factor = Side(roles, term.atom, term.layout)(xs, order, {})
                    x = x.astype(F32) * factor.astype(F32) ** int(term.number)
            x = _merged(x.astype(self._dtype), groups, len(groups))
            arrays.append(padded(x, {-1: self.width}))
        return arrays

    def _options(self, two_sided: bool) -> tuple[dict[str, Any], bool]:
        """Returns the options, and whether they hide all that the masks do."""
        band, length = self.masks.band, self._roles.keys[0].size
        options: dict[str, Any] = {"scale": self._softmax.scale}
        first, end, place = 0, length, np.arange(len(band.first))
        left, right = (max(int(x.max()), 0) for x in (place - band.first, band.end - 1 - place))
        if len(place) == length and (two_sided or not right):
            first, end = np.maximum(place - left, 0), np.minimum(place + right + 1, length)  # type: ignore[assignment]
            if not right:
                options["is_causal"] = True
            if left < length - 1 or 0 < right < length - 1:
                options["local_window_size"] = left, right
        same = band.full and bool(np.all((band.first == first) & (band.end == end)))
        return options, same and self.masks.constant(self.masks.masks)


def padded(x: jax.Array, sizes: dict[int, int]) -> jax.Array:
    """Returns `x` with zeros at the end of some dimensions, which count from the last."""
    widths = [(0, sizes.get(i, size) - size) for i, size in enumerate(x.shape, -x.ndim)]
    return jnp.pad(x, widths) if any(high for _, high in widths) else x


def repeated(x: jax.Array, times: int) -> jax.Array:
    """Returns `x` with each head repeated. `jnp.repeat` refuses a sharded axis."""
    *rest, width = x.shape
    return jnp.broadcast_to(x[..., None, :], (*rest, times, width)).reshape(*rest[:-1], -1, width)


def call_own(kernel: Callable[..., Any], call: Call) -> jax.Array:
    """Returns the result of the user's kernel, which takes exactly one batch dimension."""

    def run(*arrays: Array) -> jax.Array:
        q, k, v, bias, mask = arrays
        if q.ndim == 3:
            return run(*jax.tree.map(lambda x: x[None], arrays))[0]
        if q.ndim > 4:
            dims = [None if x is None or len(x) < len(q) else 0 for x in arrays]
            pairs = zip(arrays, dims, strict=True)
            return jax.vmap(run, dims)(*(x if x is None or dim == 0 else x[0] for x, dim in pairs))
        given = {name: x for name, x in (("bias", bias), ("mask", mask)) if x is not None}
        out = kernel(q, k, v, **given, **call.options)
        if getattr(out, "shape", None) != q.shape:
            raise ValueError(
                f"attention={getattr(kernel, '__name__', kernel)} returned "
                f"{jax.tree.map(jnp.shape, out)} for queries of shape {q.shape}. It must return "
                "one array of the queries' shape, as jax.nn.dot_product_attention does."
            )
        return out

    return run(*call.arrays)


def _size(group: Sequence[Axis]) -> int:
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
