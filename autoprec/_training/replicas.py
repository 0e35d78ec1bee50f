"""Trees in which, as under `pmap`, every array has a leading axis of devices."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def split(tree: Any) -> list[Any]:
    """Returns each device's part on the host, or nothing if the arrays share no leading axis."""
    leading = {np.shape(x)[:1] for x in jax.tree.leaves(tree)}
    if len(leading) != 1 or leading == {()}:
        return []
    tree = jax.device_get(tree)
    return [jax.tree.map(lambda x, i=i: x[i], tree) for i in range(leading.pop()[0])]


def join(parts: Sequence[Any]) -> Any:
    """The inverse of `split`. It stays on the host, since no one device need have the room."""
    return jax.tree.map(lambda *xs: jax.device_get(jnp.stack(xs)), *parts)


def agree(parts: Sequence[Any]) -> bool:
    """Returns whether all the parts hold the same values."""
    columns = zip(*map(jax.tree.leaves, parts), strict=True)
    return all(np.all((x == xs[0]) | (x != x)) for xs in columns for x in xs[1:])


def copies(tree: Any) -> list[Any]:
    """Returns `split(tree)` if that is one equal part for each of several devices, else nothing."""
    count = jax.local_device_count()
    fits = count > 1 and all(np.shape(x)[:1] == (count,) for x in jax.tree.leaves(tree))
    parts = split(tree) if fits else []
    return parts if agree(parts) else []


def shared(value: Any) -> Any:
    """Returns a scalar that every device has a copy of, or anything else as it is."""
    parts = split(value) if getattr(value, "ndim", 0) == 1 else []
    return parts[0] if parts and agree(parts) else value
