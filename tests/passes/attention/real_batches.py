"""The batches of real training, and the ways in which models turn them into masks.

A batch is its document numbers, which are 0 on padding. A spelling takes scores and those.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import autoprec
from tests.passes.attention import checks

T = 16
Q, K, V = np.random.default_rng(1).normal(size=(3, 2, T, 2, 16)).astype(np.float32)
BIAS = np.random.default_rng(2).normal(size=(2, T, T)).astype(np.float32)
LOWEST = float(jnp.finfo(jnp.float32).min)


def ids(*rows):
    return np.array([[int(x) for x in row] for row in rows], np.int32)


BATCHES = {
    "full": ids("1111111111111111", "1111111111111111"),
    "right": ids("1111111111111110", "1111100000000000"),
    "left": ids("0111111111111111", "0000000000011111"),
    "both": ids("0011111111110000", "0000000000000000"),
    "packed": ids("1112222222233334", "1111122222200000"),
    "crowded": ids("1122334455667788", "1111111111111111"),  # 16 tokens take 4 documents.
    "holes": ids("1101111001111110", "1111111111111111"),
}


def tri(dtype=bool):
    return jnp.tri(T, dtype=dtype)


def keys(ids):
    return (ids > 0)[:, None, None]


def both(ids):
    return keys(ids) & keys(ids).mT


def same(ids):
    return (ids[:, :, None] == ids[:, None])[:, None]


def full(like, number):
    return jnp.full(like.shape, number, jnp.float32)


def near():
    return jnp.abs(jnp.arange(T)[:, None] - jnp.arange(T)) < 5


def by_positions(ids):
    positions = jnp.cumsum(ids >= 0, -1)
    return (positions[:, :, None] >= positions[:, None])[:, None] & keys(ids)


MASKS = {
    "padding": keys,
    "padded queries": both,
    "causal padding": lambda ids: tri() & keys(ids),
    "documents": lambda ids: same(ids) & keys(ids),
    "causal documents": lambda ids: tri() & same(ids),
    "window": lambda ids: tri() & near() & same(ids) & both(ids),
    "product": lambda ids: jnp.minimum(ids, 1)[:, None, None] * np.tri(T),
    "minimum": lambda ids: jnp.minimum(tri(int), keys(ids).astype(int)),
    "negated": lambda ids: ~(jnp.triu(jnp.ones((T, T), bool), 1) | (ids == 0)[:, None, None]),
    "flax": lambda ids: nn.combine_masks(
        nn.make_attention_mask(ids > 0, ids > 0),
        nn.make_causal_mask(ids),
        nn.make_attention_mask(ids, ids, jnp.equal),
    ),
    "positions": by_positions,
    "signed minimum": lambda ids: jnp.minimum(tri(int), jnp.minimum(ids, 1)[:, None, None]),
}
CAUSAL = [name for name in MASKS if name not in ("padding", "padded queries", "documents")]
PROVED_CAUSAL = CAUSAL[:-2]  # For other inputs, the last two would show later keys.

APPLIED = {
    "where": lambda s, mask: jnp.where(mask, s, -1e30),
    "chosen bias": lambda s, mask: s + lax.select(mask > 0, full(mask, 0), full(mask, LOWEST)),
    "scaled bias": lambda s, mask: s + (1.0 - mask.astype(jnp.float32)) * -1e10,
    "subtracted": lambda s, mask: s - 1e9 * (mask == 0),
}


def attend(q, k, v, mask, applied="where"):
    scores = APPLIED[applied](jnp.einsum("bthd,bshd->bhts", q, k) / 4, mask)
    return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores), v)


def model(mask, applied):
    return lambda q, k, v, ids: attend(q, k, v, MASKS[mask](ids), applied)


def step(fn):
    """Returns the result and its gradients, for a loss that `weighs` each token."""

    def run(q, k, v, ids, weighs):
        out, pull = jax.vjp(lambda *xs: fn(*xs, ids), q, k, v)
        return out, *pull(jnp.cos(out * 0 + K) * weighs[..., None, None])

    return jax.jit(run)


def compare(fn, route, batches, *card):
    """Checks each batch against float32, with and without a loss on its padding.

    Returns the calls of cuDNN that ran for each, where padding has no loss.
    """
    policy, tolerance = checks.ROUTES[route]
    fused, plain, found = step(autoprec.autocast(policy)(fn)), step(fn), {}
    with checks.small_blocks(*card, counting=True) as runs:
        for name in batches:
            for weighs in (np.ones((2, T), np.float32), np.float32(BATCHES[name] > 0)):
                runs.clear()
                got, want = (f(Q, K, V, BATCHES[name], weighs) for f in (fused, plain))
                checks.assert_close(got, want, tolerance)
                jax.effects_barrier()
            found[name] = list(runs)
    return found


def fitting(mask):
    """Returns the batches whose masks are no more than lengths and offsets."""
    if mask == "causal documents":  # Padding on both sides is one document, with a hole in it.
        return {"full", "right", "left", "packed"}
    if mask in ("documents", "window", "flax"):
        return {"full", "right", "left", "both", "packed"}
    return set(BATCHES) - {"holes"}


def check(mask, applied, route):
    runs = compare(model(mask, applied), route, BATCHES)
    for name, calls in runs.items() if route == "cudnn" else ():
        assert [call["half"] for call in calls] == ["forward", "backward"], name
        assert all((call["bias"] is None) == (name in fitting(mask)) for call in calls), name
        if mask in PROVED_CAUSAL or (mask in CAUSAL and name in fitting(mask)):
            assert all("CAUSAL" in call["mask"] for call in calls), name
        assert all(call["window"] == (5 if mask == "window" else None) for call in calls)


def looped(layer):
    return lambda x, mask: lax.scan(lambda x, _: (layer(x, mask), None), x, length=2)[0]


def repeated(layer):
    return lambda x, mask: layer(layer(x, mask), mask)


# How a mask that was built once reaches the layers
PASSED = {
    "scan": looped,
    "checkpoint": lambda layer: repeated(jax.checkpoint(layer)),
    "jit": lambda layer: repeated(jax.jit(layer)),
    "all three": lambda layer: jax.jit(looped(jax.checkpoint(layer))),
    "closed over": lambda layer: lambda x, mask: jax.checkpoint(lambda x: layer(x, mask))(x),
    "carried": lambda layer: (
        lambda *start: lax.scan(lambda c, _: ((layer(*c), c[1]), None), start, length=2)[0][0]
    ),
    "cond": lambda layer: (
        lambda x, mask: lax.cond(x[0, 0, 0, 0] < 9, layer, lambda x, _: x, x, mask)
    ),
}


def layers(passed, mask, applied="where"):
    def run(q, k, v, ids):
        def layer(x, mask):
            return attend(x, k, v, mask, applied)

        return PASSED[passed](layer)(q, mask(ids))

    return run
