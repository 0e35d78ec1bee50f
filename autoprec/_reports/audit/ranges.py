"""The magnitudes that a tensor holds, against those that a format can."""

from __future__ import annotations

import dataclasses
import math

import jax.numpy as jnp
import numpy as np

from autoprec import _jax
from autoprec._jax import Array, DType

# A float32 whose exponent field is e lies between _FLOOR[e] and twice that.
_FLOOR = 2.0 ** (np.arange(255) - 127)


@dataclasses.dataclass
class Magnitudes:
    """A histogram, by power of two, of the finite nonzero values seen so far."""

    counts: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(255, np.int64))
    largest: float = 0.0

    def add(self, array: Array) -> None:
        """Counts the values of `array`."""
        values = np.abs(_jax.to_numpy(array).astype(np.float32, copy=False)).ravel()
        counts = np.bincount(values.view(np.uint32) >> 23, minlength=256)
        self.counts[1:] += counts[1:255]
        finite = values[np.isfinite(values)] if counts[255] else values
        self.largest = max(self.largest, float(finite.max(initial=0)))

    def __add__(self, other: Magnitudes) -> Magnitudes:
        return Magnitudes(self.counts + other.counts, max(self.largest, other.largest))

    def total(self, power: int = 0, below: float = math.inf) -> float:
        """Returns about the sum of this power of the values under `below`. Power 0 counts them."""
        return float((self.counts * _FLOOR**power)[below > _FLOOR * math.sqrt(2)].sum())

    def quantile(self, share: float) -> float:
        """Returns the magnitude that `share` of the values lie under, to a factor of two."""
        return float(_FLOOR[np.searchsorted(self.counts.cumsum(), share * self.counts.sum())])

    def rms(self) -> float:
        """Returns the root mean square, to a factor of two."""
        return math.sqrt(self.total(2) / (self.total() or 1))


def limits(dtype: DType) -> tuple[float, float]:
    """Returns the magnitudes below which `dtype` gives zero, and above which it overflows."""
    info = jnp.finfo(dtype)
    return float(info.smallest_subnormal) / 2, float(info.max)
