"""A branch that every example and every device takes alike."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def choose(safe: Any, fast: Callable[[], Any], exact: Callable[[], Any]) -> Any:
    """Returns `fast()` if all of `safe` is true, and else `exact()`."""
    if not isinstance(safe, jax.core.Tracer):
        return fast() if safe else exact()
    return lax.cond(everywhere(safe), fast, exact)


def switch(index: Any, branches: Sequence[Callable[[], Any]]) -> Any:
    """Returns the result of one branch. `index` must come from `everywhere` or `largest`."""
    return lax.switch(index, branches) if branches[1:] else branches[0]()


def everywhere(flags: jax.Array) -> jax.Array:
    """Returns whether all are true; see `largest`."""
    return largest(~flags) == 0


def largest(numbers: jax.Array) -> jax.Array:
    """Returns the largest integer, also over the examples of a `vmap` and a `shard_map`'s devices.

    A branch on anything less would run all ways, or leave a sum across devices waiting.
    """
    found = _largest(numbers.astype(jnp.int32))
    devices = tuple(jax.typeof(found).mat.varying)
    return lax.pmax(found, devices) if devices else found


@jax.custom_batching.custom_vmap
def _largest(numbers: jax.Array) -> jax.Array:
    return numbers.max()


_largest.def_vmap(lambda _size, _mapped, numbers: (_largest(numbers), False))
