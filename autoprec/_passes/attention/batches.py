"""What a kernel can do of one batch, row by row, and the masks and biases that it needs."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from autoprec import _jax
from autoprec._jax import Array
from autoprec._passes.attention.band import Reach
from autoprec._passes.attention.kernel import Kernel
from autoprec._passes.attention.masks import Masks, Rows
from autoprec._policy.dtypes import F32, FP16, FP16_MAX

_HUGE = 2**30  # Stands for any score from this size on, and for NaN.


def hiding_number(dtype: np.dtype) -> float:
    """Returns what a kernel adds to a hidden score, where the program may have replaced it."""
    return -(2.0**15 if dtype == FP16 else 2.0**40)


def narrowed(bias: Array, dtype: np.dtype) -> Array:
    """Returns a shifted bias for a kernel. What is above 0 or not a number is on a hidden key."""
    lowest = hiding_number(dtype)
    return jnp.where((bias > lowest) & (bias < 1), bias, lowest).astype(dtype)


def is_covered(kernel: Kernel, masks: Masks, reach: Reach) -> bool:
    """Returns whether a reach hides all that the `hiding` terms do."""
    band = masks.band
    first, end = reach.band(len(band.first), kernel.lengths[1])
    same = band.full and np.array_equal(band.first, first) and np.array_equal(band.end, end)
    return not masks.hiding or (same and masks.constant(masks.hiding))


class Batch:
    """One call's inputs. Arrays of rows are by batch, head and query.

    Attributes:
        masks: The masks and biases.
        operands: The queries, keys and values.
        covered: Whether the kernel's options hide all that the masks do.
        bare: Whether they say it all, so that no row needs a check.
        rows: Otherwise, what each query sees.
    """

    def __init__(self, kernel: Kernel, masks: Masks, reach: Reach, xs: Sequence[Array]) -> None:
        self._kernel, self._xs, self.masks = kernel, xs, masks
        self.operands = kernel.operands(xs)
        self.covered = is_covered(kernel, masks, reach)
        self._may_overflow = kernel.dtype == FP16 and bool(kernel.factors)
        self.bare = self.covered and not masks.biases and not self._may_overflow
        if not self.bare:
            self.rows = Rows(*map(kernel.by_row, masks.rows(xs, {})))

    @property
    def absorbed(self) -> jax.Array:
        """The rows that see no key, if their scores are small. Their gradients still read them."""
        return self.rows.room > 0

    @property
    def flat(self) -> jax.Array:
        """The rows that `Kernel.dead_rows` may stand for."""
        return self.rows.replaced | self.absorbed

    def unfit(self, hidden_by_array: Array) -> jax.Array:
        """Returns the rows that only the program's own ops get right.

        Args:
            hidden_by_array: Whether the kernel gets a mask or a bias, and so only lowers scores.
        """
        rows, unfit = self.rows, ~(self.rows.ordinary | self.flat)
        if self._may_overflow:  # A learned scale goes into the queries, which are then clipped.
            q = self._kernel.prepared(self.operands, self._xs)[0]
            unfit |= (jnp.abs(q).max(-1) >= FP16_MAX).mT
        needed = hidden_by_array
        if self.masks.may_absorb and needed is not True:
            needed |= ~_jax.everywhere(~self.absorbed)
        size = _jax.choose(needed, self._largest_score, lambda: jnp.int32(0))
        limit = min(-hiding_number(self._kernel.dtype) / 4, _HUGE)
        unfit |= self.absorbed & (size >= jnp.minimum(rows.room, _HUGE))
        return unfit | (hidden_by_array & (size >= limit))

    def bias(self, reach: Reach, xs: Sequence[Array]) -> Array:
        """Returns the sum of the biases within a reach, spread no further than they are."""
        kernel, masks = self._kernel, self.masks
        if not masks.biases:
            return None
        bias: Array = sum(masks.offsets(masks.biases, xs, {}))
        if reach != Reach():
            bias = jnp.where(masks.within(*reach.band(*kernel.lengths), {}), bias, -jnp.inf)
        return kernel.by_score(bias)

    def shared_shift(self, reach: Reach) -> tuple[jax.Array, jax.Array]:
        """Returns each row's largest bias, and the rows for which that is a good one to subtract.

        16 bits are exact enough only near 0, so that is where a row's largest visible bias must go.
        """
        bias = lax.stop_gradient(self.bias(reach, self._xs))
        shift = jnp.where(bias < jnp.inf, bias, -jnp.inf).max(-1)
        shift = jnp.where(jnp.isfinite(shift), shift, 0)
        near = self.rows.top >= shift - 2.0**-3 / float(jnp.finfo(self._kernel.dtype).eps)
        return shift, near | ~self.rows.ordinary

    def mask(self) -> jax.Array:
        """Returns which keys are seen, or what is added to each score if a bias may hide them."""
        masks, xs = self.masks, self._xs
        mask = masks.seen(xs, {})
        if added := masks.offsets([x for x in masks.hiding if not masks.constant([x])], xs, {}):
            mask = jnp.where(mask, sum(added), -jnp.inf)
        return self._kernel.by_score(mask)

    def _largest_score(self) -> jax.Array:
        """Returns an integer that no score's size reaches, by the lengths of queries and keys."""
        kernel = self._kernel
        size: Array = jnp.float32(kernel.softmax.scale)
        if kernel.softmax.capped is None:
            # Without the barrier, XLA would find the branch cheap enough to take every time.
            q, k, _ = lax.stop_gradient(kernel.prepared(self.operands, self._xs))
            q, k = lax.optimization_barrier((q, k))
            q, k = (jnp.square(x.astype(F32)).sum(-1).max(-2) for x in (q, k))
            groups = q.reshape(*k.shape, -1).max(-1) if k.shape[-1] > 1 else q
            size *= jnp.sqrt(math.prod((groups, k)))
        return _jax.largest(jnp.where(size < _HUGE, jnp.ceil(size), _HUGE))
