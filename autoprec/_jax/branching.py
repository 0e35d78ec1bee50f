"""A branch that every example and every device takes alike."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def choose(safe: Any, fast: Callable[[], Any], exact: Callable[[], Any]) -> Any:
    """Returns `fast()` if `safe`, and else `exact()`. All examples and devices go one way."""
    if not isinstance(safe, jax.core.Tracer):
        return fast() if safe else exact()
    safe = _everywhere(safe)
    if devices := tuple(jax.typeof(safe).mat.varying):  # A branch may hold a sum across them.
        safe = lax.pmin(safe.astype(jnp.int32), devices) > 0
    return lax.cond(safe, fast, exact)


@jax.custom_batching.custom_vmap
def _everywhere(flags: jax.Array) -> jax.Array:
    return flags.all()


_everywhere.def_vmap(lambda _size, _mapped, flags: (_everywhere(flags), False))
