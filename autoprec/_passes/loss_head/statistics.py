"""Finds a row's maximum and its sum of exponentials in one pass over the logits, and not two."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from autoprec import _jax
from autoprec._cast.values import standing_in
from autoprec._facts import axes
from autoprec._jax import Array, Eqn
from autoprec._passes.loss_head import finding
from autoprec._policy.dtypes import F32


def in_one_pass(bind: axes.Bind) -> axes.Bind:
    """Returns `bind`, but with the sum of `exp(x - shift)` taken in the pass for `x`'s maximum."""
    # By an array's identity, which each entry keeps alive: its rows' statistics, and their shift.
    made: dict[tuple[str, int], tuple[Any, ...]] = {}

    def bound(eqn: Eqn, *arrays: Array, **changed: Any) -> list[Any]:
        name, results = eqn.primitive.name, bind(eqn, *arrays, **changed)
        if not arrays or np.shape(arrays[0])[-1:] < (finding.MIN_CLASSES,):
            return results
        x, out = arrays[0], results[0]
        if name == "reduce_max" and x.dtype == F32 and (*eqn.params["axes"],) == (x.ndim - 1,):
            peak, total = _statistics(lax.stop_gradient(x))
            made["rows", id(x)] = x, peak, total
            return [standing_in(peak, out)]
        is_shift = name == "sub" and np.shape(arrays[1]) == (*np.shape(x)[:-1], 1)
        if is_shift and (rows := made.get(("rows", id(x)))):
            made["shifted", id(out)] = out, *rows[1:], arrays[1]
        if name == "exp" and (rows := made.get(("shifted", id(x)))):
            made["exp", id(out)] = out, *rows[1:]
        if name == "reduce_sum" and (rows := made.get(("exp", id(x)))):
            _, peak, total, shift = rows
            if tuple(eqn.params["axes"]) == (x.ndim - 1,) and out.dtype == F32:
                return [standing_in(total * jnp.exp(peak - lax.stop_gradient(shift)[..., 0]), out)]
        return results

    return bound


def _statistics(x: Array) -> list[Array]:
    types = [jax.typeof(x.max(-1))] * 2
    return _jax.Deferred("row_statistics", _in_two_passes, types, _for_hardware)(x)


def _in_two_passes(x: Array) -> list[Array]:
    peak = x.max(-1, keepdims=True)
    return [peak[..., 0], jnp.exp(x - jnp.where(jnp.isfinite(peak), peak, 0)).sum(-1)]


def _for_hardware(target: _jax.Hardware, x: Array) -> Sequence[Array]:
    """A CPU cannot vectorise the running sum, and its second pass finds the row in its cache.

    If a row is split over devices, XLA would gather each part's running sum, which sends more.
    """
    may_be_split = target.unsharded > 1 or jax.typeof(x).sharding.mesh.explicit_axes
    if target.platform != "cuda" or may_be_split:
        return _in_two_passes(x)
    return _running(x)


def _running(x: Array) -> Sequence[Array]:
    def joined(one: Sequence[Array], other: Sequence[Array]) -> tuple[Array, Array]:
        (a, sum_a), (b, sum_b) = one, other
        less = jnp.where(a == b, 1, jnp.exp(-jnp.abs(a - b)))
        return jnp.maximum(a, b), jnp.where(a > b, sum_a + sum_b * less, sum_a * less + sum_b)

    operands = _jax.varying_alike(x, jnp.ones_like(x), F32.type(-np.inf), F32.type(0))
    return lax.reduce(tuple(operands[:2]), tuple(operands[2:]), joined, (x.ndim - 1,))
