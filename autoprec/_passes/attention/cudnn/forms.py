"""The small forms in which cuDNN takes a mask, and whether a batch's mask has one of them."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from autoprec._jax import Array
from autoprec._passes.attention.band import Reach


class Form(NamedTuple):
    """One way to tell cuDNN what each query sees.

    Attributes:
        reach: What its options say.
        arrays: What says the rest, by the names that `cudnn` knows. None stands for the whole mask.
        fits: Whether that is the batch's mask, for each query that sees a key.
        keys: The keys whose gradients the kernel writes, by batch.
    """

    reach: Reach
    arrays: dict[str, Array] | None
    fits: Any = True
    keys: Any = True


def sequences(first: Array, end: Array, live: Array, keys: int, reach: Reach, most: int) -> Form:
    """Returns up to `most` runs of queries, each with a run of keys of its own.

    Args:
        first: The first key that each query sees, by batch and query.
        end: One past the last.
        live: The queries that matter.
        keys: How many keys there are.
        reach: The options, which count from the start of each run.
        most: With 1, the one run starts at the first query and key, so its lengths say it all.
    """
    count, axis = first.shape[-1], first.ndim - 1
    reached = lax.cummax(jnp.where(live, end, 0), axis)
    before = jnp.pad(reached[..., :-1], [*[(0, 0)] * axis, (1, 0)])
    run = jnp.cumsum(live & (first >= before), axis, jnp.int32) - 1
    place = lax.iota(jnp.int32, count)[:, None]
    first, end = first[..., None], end[..., None]
    member = live[..., None] & (run[..., None] == lax.iota(jnp.int32, most))

    def least(x: Array) -> Array:
        found = jnp.where(member, x, count + keys).min(-2, keepdims=True)
        return jnp.where(member.any(-2, keepdims=True) & (most > 1), found, 0)

    q_start, k_start = least(place), least(first)
    q_end, k_end = (jnp.where(member, x, 0).max(-2, keepdims=True) for x in (place + 1, end))
    own = k_start + place - q_start  # The key on a query's diagonal.
    low = k_start if reach.left is None else jnp.maximum(k_start, own - reach.left)
    high = k_end if reach.right is None else jnp.minimum(k_end, own + reach.right + 1)
    fits = ~live | (member & (first == low) & (end == high)).any(-1)
    key = lax.iota(jnp.int32, keys)[:, None]
    written = ((k_start <= key) & (key < k_end)).any(-1)
    # cuDNN gives NaN for a sequence without keys, so an empty row gets one query and one key.
    some = (lax.iota(jnp.int32, most) == 0).astype(jnp.int32)
    lengths = (jnp.maximum(x, some) for x in (q_end - q_start, k_end - k_start))
    spans = jnp.stack([q_start, k_start, *lengths], -1)[..., 0, :, :]
    return Form(reach, {"spans": spans}, fits, written)


def bounds(first: Array, end: Array, live: Array, keys: int, reach: Reach) -> Form:
    """Returns a first key for each query, and one end for all. Scores with a cap can take that."""
    last = jnp.where(live, end, 1).max(-1, keepdims=True)
    place = lax.iota(jnp.int32, first.shape[-1])
    high = last if reach.right is None else jnp.minimum(last, place + reach.right + 1)
    arrays = {"first": jnp.where(live, first, 0), "keys": lax.iota(jnp.int32, keys) < last}
    return Form(reach._replace(left=None), arrays, ~live | (end == high))
