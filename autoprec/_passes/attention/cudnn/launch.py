"""Fits one device's arrays to what cuDNN takes, and its results to them again."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from autoprec._passes.attention.band import Reach
from autoprec._passes.attention.batches import hiding_number, narrowed
from autoprec._passes.attention.blockwise import divisor
from autoprec._passes.attention.kernel import TILE, padded
from autoprec._policy.dtypes import BF16, F32

# The last dimensions of each array: queries, keys, heads of either, features, and sequences.
DIMS = {"q": "tnd", "k": "skd", "v": "skd", "out": "tnd", "lse": "nt", "cotangent": "tnd"}
DIMS |= {"bias": "nts", "mask": "nts", "shift": "nt", "spans": "mf", "first": "t", "keys": "s"}
SHAREABLE = ("bias", "mask", "shift", "spans", "first", "keys")  # One may serve the whole batch.

_MOST_SEQUENCES = 65535  # A larger batch compiles, and then fails to launch.
_MOST_SPREAD = 2**25  # Scores at a time, where a bias must be spread over the batch.

Arrays = dict[str, jax.Array]


class Options(NamedTuple):
    """What is fixed about a call.

    Attributes:
        scale: What multiplies the scores, after any cap.
        reach: Its right is 0 or None.
        capped: See `Logits`.
    """

    scale: float
    reach: Reach
    capped: float | None


def launch(
    kernel: Callable[..., Any], options: Options, results: list[str], arrays: Arrays
) -> list[jax.Array]:
    """Returns arrays that are shaped like those named in `results`.

    Args:
        kernel: One of cuDNN's two halves.
        options: What is fixed.
        results: What it returns.
        arrays: Besides its operands, the float32 `bias`, a `mask` that is boolean or added, and the
            `shift` to subtract from their sum; or else the arrays of one of the `forms`.
    """
    batch = arrays["q"].shape[:-3]
    count = math.prod(batch)

    def flat(name: str, x: jax.Array) -> jax.Array:
        tail = x.shape[len(batch) :]
        shared = name in ("bias", "mask", "shift") and math.prod(x.shape[: len(batch)]) == 1
        return (x if shared else jnp.broadcast_to(x, (*batch, *tail))).reshape(-1, *tail)

    def restored(name: str, x: jax.Array) -> jax.Array:
        x = x.reshape(*(batch if len(x) == count else [1] * len(batch)), *x.shape[1:])
        ones = [i for i, n in enumerate(arrays[name].shape) if n == 1] if name == "bias" else []
        return x.sum(ones, keepdims=True) if ones else x

    given = {name: flat(name, x) for name, x in arrays.items()}
    run = functools.partial(_fitted, kernel, options, results)
    return list(map(restored, results, _in_parts(run, given, results)))


def _in_parts(run: Callable[..., Any], arrays: Arrays, results: list[str]) -> list[jax.Array]:
    """Runs a batch that is too large for one launch, or whose bias would be, a part at a time."""
    count, queries, heads, width = arrays["q"].shape
    keys, sequences = arrays["k"].shape[1], arrays["spans"].shape[1] if "spans" in arrays else 1
    most = _MOST_SEQUENCES // sequences
    if sequences > 1:  # Offsets count elements, in 32 bits.
        most = min(most, 2**31 // ((max(queries, keys) + 2) * heads * (width + 16)))
    if "bias" in arrays and len(arrays["bias"]) < len(arrays["shift"]):
        most = min(most, _MOST_SPREAD // (heads * queries * keys))
    if (size := divisor(count, most)) == count:
        return run(arrays)
    parts = {name: x.reshape(-1, size, *x.shape[1:]) for name, x in arrays.items() if len(x) > 1}
    summed = "bias" in results and "bias" not in parts

    def step(total: Any, part: Arrays) -> tuple[Any, list[jax.Array]]:
        out = run(arrays | part)
        return (total + out.pop(), out) if summed else (total, out)

    total, stacks = lax.scan(step, jnp.zeros_like(arrays["bias"]) if summed else None, parts)
    return [x.reshape(count, *x.shape[2:]) for x in stacks] + jax.tree.leaves(total)


def _fitted(
    kernel: Callable[..., Any], options: Options, results: list[str], arrays: Arrays
) -> list[jax.Array]:
    """cuDNN needs even lengths, and a multiple of 8 features. With offsets, 16 save much memory."""
    count, queries, _, width = arrays["q"].shape
    keys = arrays["k"].shape[1]
    spans: Any = arrays.get("spans")
    packed, capped = spans is not None and spans.shape[1] > 1, options.capped is not None
    real = {"t": queries, "s": keys, "d": width}
    multiples = {"t": 2, "s": TILE if capped else 2, "d": 16 if packed else 8}
    sizes = {dim: n + -n % multiples[dim] for dim, n in real.items()}

    def fit(name: str, x: jax.Array) -> jax.Array:
        dims = enumerate(DIMS[name], -len(DIMS[name]))
        return padded(x, {i: sizes[dim] for i, dim in dims if dim in sizes})

    given: dict[str, Any] = {name: fit(name, x) for name, x in arrays.items()}
    bias = _bias(*(given.pop(name, None) for name in ("bias", "mask", "shift")))
    if capped:
        given |= _with_cap(options, keys, bias, given.pop("first", None), given.pop("keys", None))
    else:
        left, right = options.reach
        window = None if left is None else left + 1
        given |= {"scale": options.scale, "causal": right == 0, "sliding_window_length": window}
        if bias is not None:
            given["bias"] = narrowed(bias, given["q"].dtype)
        # With a bias, Hopper's backward kernel reads past a last part of a tile, unless it is told.
        if spans is None and ((keys % 2 and right != 0) or (bias is not None and keys % TILE)):
            spans = jnp.broadcast_to(jnp.int32([0, 0, sizes["t"], keys]), (count, 1, 4))
        given.pop("spans", None)
        given |= {} if spans is None else _sequences(spans)
    if packed and "lse" in given:
        given["lse"] = _by_sequence(given["lse"], spans)
    out = dict(zip(results, kernel(**given), strict=True))
    if packed and "lse" in out:
        out["lse"] = _by_row(out["lse"], spans)
    out = {name: x[(..., *(slice(real.get(dim)) for dim in DIMS[name]))] for name, x in out.items()}
    if "bias" in out:
        ones = [i for i, n in enumerate(arrays["bias"].shape) if n == 1]
        out["bias"] = out["bias"].astype(F32).sum(ones, keepdims=True)
    return list(out.values())


def _bias(bias: Any, mask: Any, shift: Any) -> Any:
    """Returns all that is added to the scores, in float32, or None."""
    if mask is not None and mask.dtype == bool:
        mask = jnp.where(mask, F32.type(0), -jnp.inf)
    parts = [
        x for x in (bias, mask, shift if shift is None else -shift[..., None]) if x is not None
    ]
    return sum(parts[1:], parts[0]) if parts else None


def _with_cap(options: Options, keys: int, bias: Any, first: Any, shown: Any) -> dict[str, Any]:
    """cuDNN takes no other option beside a function of the scores, so that hides the keys too.

    Each of its ops needs an operand that is as large as the scores, and arrays must be float32.
    """
    (left, right), hidden = options.reach, hiding_number(BF16)
    if shown is not None:
        bias = jnp.where(shown, F32.type(0), hidden)[:, None, None]
    arrays = [] if bias is None else [jnp.maximum(bias, hidden)]
    arrays += [] if first is None else [first[:, None, :, None]]

    def soft_cap(scores: jax.Array, *arrays: jax.Array) -> jax.Array:
        query, key = (lax.broadcasted_iota(jnp.int32, scores.shape, dim) for dim in (2, 3))
        seen = [key < keys] * (keys < scores.shape[3]) + [query >= key] * (right == 0)
        seen += [] if left is None else [query - key <= left]
        seen += [key >= x for x in arrays[1:]]
        scores = options.scale * lax.tanh(scores * (options.capped or 0))
        if seen:
            where = functools.reduce(lax.bitwise_and, seen)
            scores = lax.select(where, scores, lax.full_like(scores, hidden))
        return scores + arrays[0] if arrays else scores

    return {"score_mod": soft_cap, "score_mod_args": tuple(arrays)}


def _sequences(spans: jax.Array) -> dict[str, jax.Array]:
    """Returns JAX's arguments for each row's sequences. It takes -1 for those that are unused."""
    if spans.shape[1] == 1:
        return {"q_seqlen": spans[:, 0, 2], "kv_seqlen": spans[:, 0, 3]}
    q_start, k_start, q_length, k_length = jnp.unstack(
        jnp.where(spans[..., 2:3] > 0, spans, -1), axis=-1
    )
    offsets = (jnp.pad(x, [(0, 0), (0, 1)], constant_values=-1) for x in (q_start, k_start))
    names = "q_seqlen", "kv_seqlen", "q_offsets", "kv_offsets"
    return dict(zip(names, (q_length, k_length, *offsets), strict=True))


def _by_row(stats: jax.Array, spans: jax.Array) -> jax.Array:
    """cuDNN gives each sequence in use a whole row of statistics, which is too much to keep."""
    queries = stats.shape[-1]
    place, used = lax.iota(jnp.int32, queries), spans[..., 2] > 0
    begun = used[:, None] & (spans[:, None, :, 0] <= place[:, None])
    earlier = jnp.cumsum(used.sum(1, jnp.int32)) - used.sum(1, jnp.int32)
    sequence = earlier[:, None] + jnp.maximum(begun.sum(-1, jnp.int32) - 1, 0)
    start = jnp.where(begun, spans[:, None, :, 0], 0).max(-1)
    return stats.at[sequence, :, place - start].get(mode="promise_in_bounds").mT


def _by_sequence(lse: jax.Array, spans: jax.Array) -> jax.Array:
    """The reverse of `_by_row`."""
    most, (_, heads, queries) = spans.shape[1], lse.shape
    ranks = jnp.cumsum(spans[..., 2].ravel() > 0, dtype=jnp.int32)
    which = jnp.minimum((ranks <= lax.iota(jnp.int32, len(ranks))[:, None]).sum(-1), len(ranks) - 1)
    longer = padded(lse, {-1: 2 * queries})

    def one(row: jax.Array, start: jax.Array) -> jax.Array:
        return lax.dynamic_slice(longer, (row, row * 0, start), (1, heads, queries))[0]

    return jax.vmap(one)((which // most).astype(jnp.int32), spans[..., 0].ravel()[which])
