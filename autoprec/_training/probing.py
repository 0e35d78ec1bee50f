"""Learns what an Optax transformation does by running it on a small copy of its arguments."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from autoprec._cast.region import CURRENT
from autoprec._cast.trees import split_arrays


@contextlib.contextmanager
def aside() -> Iterator[None]:
    """Runs its body at once, outside any transformation and any block."""
    with jax.core.eval_context(), CURRENT(None), jax.debug_nans(False), jax.debug_infs(False):
        yield


def small(tree: Any, value: float, count: int = 1, *, keep_scalars: bool = False) -> Any:
    """Returns a tree whose arrays have at most two elements along each axis, all `value`.

    Integers are `count`.
    """

    def one(x: Any) -> Any:
        if keep_scalars and not x.shape:
            return jnp.asarray(jax.device_get(x)) if x.dtype.kind in "iuf" else x
        shape = [min(size, 2) for size in x.shape]
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            return jnp.broadcast_to(jax.random.key(0), shape)
        return jnp.full(shape, value if jnp.issubdtype(x.dtype, jnp.inexact) else count, x.dtype)

    _, arrays, join = split_arrays(tree)
    return join(list(map(one, arrays)))
