"""How a weight is rounded to 8 or 4 bits, and how it is read back."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from autoprec._formats.int8 import to_int8
from autoprec._formats.operands import SMALLEST_MAXIMUM, largest, largest_or_inf
from autoprec._formats.scaling import to_fp8
from autoprec._jax import Array
from autoprec._policy.dtypes import BF16, F32
from autoprec._policy.fp8 import Scaled

_PHASES = 64


def _to_fp8(x: Array, axes: Sequence[int]) -> tuple[Array, Array]:
    """e4m3 has range to spare, so each line takes the scale within an octave that rounds best."""
    peak = largest(x, axes)

    def error(factor: Array) -> Array:
        scaled = x * (448 / factor / jnp.maximum(peak, SMALLEST_MAXIMUM))
        return jnp.square(lax.reduce_precision(scaled, 8, 3) - scaled).sum(axes) * factor**2

    factors = np.exp2(np.arange(_PHASES, dtype=np.float32) / _PHASES)
    best = lax.map(error, factors).argmin(0).reshape(peak.shape)
    return to_fp8(x, peak * jnp.exp2(best.astype(F32) / _PHASES), Scaled("e4m3"))


# Each gives the values, and a float32 scale for each line along some axes.
BY_CHANNEL: dict[str, Callable[[Array, Sequence[int]], tuple[Array, Array]]] = {
    "int8": lambda x, axes: to_int8(x, largest_or_inf(x, axes)),
    "fp8": _to_fp8,
}

GROUP = 32  # Neighbours along a summed axis that share a bf16 scale: 4.5 bits a weight in all.
LEVELS = {
    "int4": np.arange(-8, 8, dtype=np.float32),
    # Quantiles of a normal distribution, from Dettmers et al., "QLoRA" (2023).
    "nf4": np.float32([
        -1.0, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.0910500, 0.0,
        0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.5626170, 0.7229568, 1.0,
    ]),
}  # fmt: skip
_REACHES = (0.88, 0.92, 0.96, 1.0, 1.04, 1.08)  # Of the last level, to a group's largest value.
GROWTH = 1.25  # No value is rounded to more than this times its group's largest: 8/7 of a reach.


class Packing(NamedTuple):
    """How bytes hold 4-bit codes along their last axis, each even one in the low half.

    Attributes:
        kind: The name of the levels.
        padding: How many codes fill up the last group.
    """

    kind: str
    padding: int

    def shape(self, packed: Sequence[int]) -> tuple[int, ...]:
        """Returns the shape of the weight, given that of its bytes."""
        return (*packed[:-1], 2 * packed[-1] - self.padding)

    def pack(self, x: Array) -> tuple[Array, Array]:
        """Returns a weight's bytes and scales. Each scale is the best of a few for its group."""
        levels, lines = LEVELS[self.kind], x.shape[:-1]
        x = jnp.pad(x.astype(F32), [*[(0, 0)] * len(lines), (0, self.padding)])
        groups = x.reshape(*lines, -1, GROUP)
        low, high = groups.min(-1, keepdims=True), groups.max(-1, keepdims=True)
        peak = jnp.where(-low > high, low, high)

        def nearest(scales: Array) -> Array:
            scaled = groups / jnp.where(scales == 0, 1, scales)
            middles = (levels[1:] + levels[:-1]) / 2
            return functools.reduce(jnp.add, (jnp.uint8(scaled > middle) for middle in middles))

        def attempt(factor: Array) -> tuple[Array, Array]:
            scales = lax.reduce_precision(peak * factor, 8, 7)
            errors = (self._level(nearest(scales)) * scales - groups) / jnp.where(peak, peak, 1)
            return scales, jnp.square(errors).sum(-1, keepdims=True)

        # The levels are not symmetric, so a negative scale fits half of the groups better.
        factors = np.outer(1 / levels[[0, -1]], np.float32(_REACHES)).ravel()
        tried, errors = lax.map(attempt, factors)
        scales = jnp.take_along_axis(tried, errors.argmin(0)[None], 0)[0]
        scales = jnp.where(jnp.isfinite(groups).all(-1, keepdims=True), scales, jnp.nan)
        codes = nearest(scales).reshape(x.shape)
        return codes[..., ::2] | (codes[..., 1::2] << 4), scales[..., 0].astype(BF16)

    def unpack(self, values: Array, scales: Array) -> Array:
        """Returns the weight in float32, by ops that XLA fuses into whatever reads it."""
        shifts = lax.broadcasted_iota(np.uint8, (*values.shape, 2), values.ndim) * np.uint8(4)
        codes = (values[..., None] >> shifts) & np.uint8(15)
        x = self._level(codes).reshape(*scales.shape, GROUP) * scales.astype(F32)[..., None]
        return lax.collapse(x, -2)[..., : self.shape(values.shape)[-1]]

    def halves(self, values: Array, scales: Array) -> list[Array]:
        """Returns the even and the odd elements of `unpack`, padded. A CPU makes them faster."""
        groups, scales = values.reshape(*scales.shape, -1), scales.astype(F32)[..., None]
        nibbles = groups & np.uint8(15), groups >> np.uint8(4)
        return [(self._level(codes) * scales).reshape(values.shape) for codes in nibbles]

    def _level(self, codes: Array) -> Array:
        levels = LEVELS[self.kind]
        if self.kind == "int4":
            return codes.astype(F32) + levels[0]
        return jnp.asarray(levels).at[codes].get(mode="promise_in_bounds")
