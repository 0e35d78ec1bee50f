"""Swaps a ReLU with the max-pool after it, and picks each window's element without a scatter."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from autoprec import _jax
from autoprec._cast import marks
from autoprec._jax import Array, Eqn, Jaxpr, Params, Var
from autoprec._passes.recompute import peepholes, relu

_NOTE = marks.note("fired", "pool_before_relu", "the same result, with less for the ReLU to do")
_WINDOW = 16  # Each element of a window is a few ops to compile.


def pool_before_relu(jaxpr: Jaxpr) -> Jaxpr:
    """Returns a chain with its pools first, keeping every value and gradient."""
    makers, edits = _jax.makers(jaxpr), {}
    for eqn in jaxpr.eqns:
        if eqn.primitive is lax.reduce_window_max_p and _has_plain_windows(eqn.params):
            result = eqn.invars[0]
            x = relu.operand(makers, result)
            if x is None or x.aval != result.aval or not _is_whole(eqn):
                continue
            ops = _jax.assemble([x], [result], jaxpr.eqns)
            passes_nan = bool(np.isnan(relu.at(makers, result, {x: np.nan})))
            is_standard = passes_nan and relu.is_flat_at_zero(ops)
            if is_standard or not any(map(_jax.bodies, ops.eqns)):
                own = None if is_standard else ops
                edits[eqn.outvars[0]] = _NOTE, functools.partial(_pooled, eqn, x, own, passes_nan)
    if not edits:
        return jaxpr
    run = functools.partial(peepholes.with_edits, jaxpr, edits)
    return _jax.flat(run, [var.aval for var in jaxpr.invars])


def _pooled(pool: Eqn, x: Var, ops: Jaxpr | None, passes_nan: bool, env: Mapping[Any, Any]) -> Any:
    """Runs the ReLU on the element that the pool would have picked after it.

    Where all are zero that is the first, and its gradient depends on whether it was negative.
    """

    def position(x: Array) -> Array:
        key = jnp.where(x > 0, x, 0)
        best, *others = _elements(jnp.where(jnp.isnan(x), np.inf, key) if passes_nan else key, pool)
        index = jnp.zeros_like(best, jnp.int8)
        for i, other in enumerate(others, 1):
            index, best = jnp.where(other > best, i, index), jnp.maximum(other, best)
        return index

    # As one op, so that the backward pass is given its byte and not each comparison.
    index = _jax.checkpoint(lambda x: [position(x)], lax.stop_gradient(env[x]))[0]
    picked, *others = _elements(env[x], pool)
    for i, other in enumerate(others, 1):
        picked = lax.select(index == i, other, picked)

    def smaller(eqn: Eqn, operands: list[Any]) -> list[Any]:
        shape = {"shape": picked.shape} if "shape" in eqn.params else {}
        return _jax.bind(eqn, operands, **shape)

    return _jax.evaluate(ops, [picked], smaller)[0] if ops else jax.nn.relu(picked)


def _elements(x: Array, pool: Eqn) -> list[Array]:
    """Returns every window's first element, every window's second, and so on."""
    params, shape = pool.params, pool.outvars[0].aval.shape
    padding = [(low, high, 0) for low, high in params["padding"]]
    x = lax.pad(x, lax.full_like(x, -np.inf, shape=()), padding)
    steps = params["window_strides"]
    reach = np.array([(n - 1) * step + 1 for n, step in zip(shape, steps, strict=True)])
    starts = np.ndindex(*params["window_dimensions"])
    return [lax.slice(x, start, (reach + start).tolist(), steps) for start in starts]


def _has_plain_windows(params: Params) -> bool:
    """A window that holds only padding gives -inf, which a ReLU after it would change."""
    sizes = zip(params["padding"], params["window_dimensions"], strict=True)
    dense = {*params["base_dilation"], *params["window_dilation"]} == {1}
    small = math.prod(params["window_dimensions"]) <= _WINDOW
    return dense and small and all(max(padding) < size for padding, size in sizes)


def _is_whole(pool: Eqn) -> bool:
    """Returns whether sizes are known and not 0, and no type shards a pooled axis."""
    aval, params, out = pool.invars[0].aval, pool.params, pool.outvars[0].aval
    windows = zip(aval.sharding.spec, params["window_dimensions"], strict=False)
    known = all(isinstance(size, int) and size for size in (*aval.shape, *out.shape))
    return known and not any(names and size > 1 for names, size in windows)
