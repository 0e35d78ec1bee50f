"""Ways to write attention. Each takes queries, keys and values by batch, position and head."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

B, T, H, D = 2, 13, 4, 8  # No block divides 13.
RNG = np.random.default_rng(0)
Q, K, V = RNG.normal(size=(3, B, T, H, D)).astype(np.float32)
BIAS = RNG.normal(size=(H, T, T)).astype(np.float32)
LENGTHS = np.array([T, 9], np.int32)
ARGS = Q, K, V, BIAS, LENGTHS
dpa = jax.nn.dot_product_attention


def causal():
    return jnp.tri(T, dtype=bool)


def distance():
    return jnp.arange(T)[:, None] - jnp.arange(T)


def right_padding(lengths):
    return (jnp.arange(T) < lengths[:, None])[:, None, None]


def left_padding(lengths):
    return (jnp.arange(T)[None] >= T - lengths[:, None])[:, None, None]


def hide(scores, mask=None, fill=-1e30):
    return jnp.where(causal() if mask is None else mask, scores, fill)


def between(weigh):
    """Returns the attention whose weights are `weigh(scores, bias, lengths)`."""

    def attend(q, k, v, bias, lengths):
        scores = jnp.einsum("bthd,bshd->bhts", q, k) / jnp.sqrt(D)
        return jnp.einsum("bhts,bshd->bthd", weigh(scores, bias, lengths), v)

    return attend


def softmax_of(logits):
    return between(lambda *args: jax.nn.softmax(logits(*args)))


def by_hand(s, *_):
    e = jnp.exp(hide(s) - hide(s).max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def by_reciprocal(s, *_):
    e = jnp.exp(s)
    return (1 / e.sum(-1))[..., None] * e


def zeroed_twice(s, mask):
    e = jnp.where(mask, jnp.exp(hide(s, mask) - hide(s, mask).max(-1, keepdims=True)), 0)
    return e / e.sum(-1, keepdims=True)


def by_logsumexp(s, *_):
    s = hide(s, fill=-jnp.inf)
    return jnp.exp(s - jax.nn.logsumexp(s, -1, keepdims=True))


def with_custom_jvp(s, *_):
    with jax.softmax_custom_jvp(True):
        return jax.nn.softmax(hide(s))


def divided_late(q, k, v, *_):
    s = hide(jnp.einsum("bthd,bshd->bhts", q, k) / 3)
    e = jnp.exp(s - lax.stop_gradient(s.max(-1, keepdims=True)))
    return jnp.einsum("bhts,bshd->bthd", e, v) / e.sum(-1).transpose(0, 2, 1)[..., None]


def merged_heads(q, k, v, *_):
    q, k, v = (x.transpose(0, 2, 1, 3).reshape(B * H, T, D) for x in (q, k, v))
    s = (q @ k.mT).reshape(B, H, T, T) * 0.3 + jnp.triu(jnp.full((T, T), -jnp.inf), 1)
    return jax.nn.softmax(s).reshape(B * H, T, T) @ v


def keys_first(q, k, v, *_):
    s = hide(jnp.einsum("bshd,bthd->bhst", k, q) / 3, causal().T)
    return jnp.einsum("bshd,bhst->bthd", v, jax.nn.softmax(s, 2))


def repeated(q, k, v, *rest):
    k, v = (jnp.repeat(x[:, :, :2], 2, 2) for x in (k, v))
    return softmax_of(lambda s, *_: hide(s))(q, k, v, *rest)


def on_a_grid(q, k, v, bias, lengths, masked=False):
    q, k, v = (x[:, :12, 0].reshape(B, 3, 4, D) for x in (q, k, v))
    s = jnp.einsum("bhwc,bijc->bhwij", q, k) / 3
    if masked:
        real = jnp.arange(3)[:, None] < lengths[:, None, None, None, None] - 7
        s = hide(s + bias[0, :12, :12].reshape(3, 4, 3, 4), real)
    return jnp.einsum("bhwij,bijc->bhwc", jax.nn.softmax(s, (3, 4)), v)


def one_head(q, k, v):
    return jax.nn.softmax(hide(q @ k.T / 3)) @ v


def segments(s, _, lengths):
    ids = (jnp.arange(T) >= lengths[:, None] - 4).astype(int)
    return hide(s, causal() & (ids[:, :, None] == ids[:, None])[:, None])


def twice_masked(weigh):
    return between(lambda s, _, lengths: weigh(s, causal() & left_padding(lengths)))


def by_positions(s, _, lengths):
    positions = jnp.cumsum(left_padding(lengths), -1)
    return hide(s, causal() & left_padding(lengths) & (positions > positions.mT - 4))


def dropout(s, *_):
    keep = jax.random.bernoulli(jax.random.key(0), 0.7, s.shape)
    return jnp.where(keep, jax.nn.softmax(hide(s)) / 0.7, 0)


def divided_then_zeroed(s, mask):
    return hide(jax.nn.softmax(hide(s, mask)) / mask.sum(-1, keepdims=True), mask, 0)


def top_k(s, *_):
    return hide(s, s >= lax.top_k(s, 3)[0][..., -1:])


def with_sink(s, bias, _):
    sink = jnp.broadcast_to(bias[:, :1, :1], (B, H, T, 1))
    return jax.nn.softmax(jnp.concatenate([hide(s), sink], -1))[..., :-1]


@jax.custom_jvp
def steep(x):
    return x


steep.defjvps(lambda t, *_: 3 * t)

CAUSAL = {"mask": "CAUSAL", "bias": None}
NO_MASK = {"mask": "PADDING", "bias": None}  # The keys are padded to an even length.
OFFSETS = {"mask": "PADDING", "bias": None, "sequences": 2}

# name: (attention, what cuDNN is asked for)
FOR_KERNELS = {
    "jax.nn": (lambda q, k, v, *_: dpa(q, k, v, is_causal=True), CAUSAL),
    "by hand": (between(by_hand), CAUSAL),
    "reciprocal": (between(by_reciprocal), NO_MASK),
    "logsumexp": (between(by_logsumexp), CAUSAL),
    "log_softmax": (between(lambda s, *_: jnp.exp(jax.nn.log_softmax(hide(s)))), CAUSAL),
    "where=": (between(lambda s, *_: jax.nn.softmax(s, where=causal())), CAUSAL),
    "custom_jvp": (between(with_custom_jvp), CAUSAL),
    "divided late": (divided_late, CAUSAL),
    "merged heads": (merged_heads, CAUSAL),
    "keys first": (keys_first, CAUSAL),
    "vmap": (lambda q, k, v, *_: jax.vmap(jax.vmap(one_head, 1, 1))(q, k, v), CAUSAL),
    "one head": (lambda q, k, v, *_: one_head(q[0, :, 0], k[0, :, 0], v[0, :, 0]), CAUSAL),
    "numpy mask": (softmax_of(lambda s, *_: hide(s, np.tri(T, dtype=bool))), CAUSAL),
    "inverted mask": (softmax_of(lambda s, *_: jnp.where(distance() < 0, -1e9, s) / 2), CAUSAL),
    "grouped": (
        lambda q, k, v, *_: dpa(q, k[:, :, :2], v[:, :, :2], is_causal=True),
        {**CAUSAL, "shapes": ((B, T + 1, H, D), (B, T + 1, 2, D))},
    ),
    "repeated": (repeated, {**CAUSAL, "shapes": ((B, T + 1, H, D), (B, T + 1, 2, D))}),
    "one key head": (lambda q, k, v, *_: dpa(q, k[:, :, :1], v[:, :, :1]), NO_MASK),
    "cross": (lambda q, k, v, *_: dpa(q, k[:, :6], v[:, :6]), {"mask": "NO_MASK", "bias": None}),
    "narrow values": (
        lambda q, k, v, *rest: softmax_of(lambda s, *_: s)(q, k, v[..., :5], *rest),
        NO_MASK,
    ),
    "window": (
        softmax_of(lambda s, *_: hide(s, (distance() >= 0) & (distance() < 4))),
        {**CAUSAL, "window": 4},
    ),
    "grouped window": (
        lambda q, k, v, *_: dpa(q, k[:, :, :2], v[:, :, :2], local_window_size=(5, 0)),
        {**CAUSAL, "window": 6},
    ),
    "two-sided window": (
        lambda q, k, v, *_: dpa(q, k, v, local_window_size=(2, 3)),
        {"bias": (1, 1, T + 1, T + 1)},
    ),
    "almost causal": (
        softmax_of(lambda s, *_: hide(s, causal() & (distance() != 7))),
        {"mask": "PADDING_CAUSAL", "bias": (1, 1, T + 1, T + 1)},
    ),
    "padding": (softmax_of(lambda s, _, n: hide(s, right_padding(n))), OFFSETS),
    "added padding": (softmax_of(lambda s, _, n: s - 1e9 * ~right_padding(n)), OFFSETS),
    "lengths": (lambda q, k, v, _, n: dpa(q, k, v, query_seq_lengths=n), NO_MASK),
    "segments": (softmax_of(segments), {"mask": "PADDING_CAUSAL", "bias": None, "sequences": 3}),
    "bias": (
        softmax_of(lambda s, bias, _: hide((s + bias) / 2)),
        {"mask": "PADDING_CAUSAL", "bias": (1, H, T + 1, T + 1), "bias_gradient": True},
    ),
    "large bias": (
        softmax_of(lambda s, *_: hide(s + 64 + 0.7 * jnp.arange(T))),
        {"mask": "PADDING_CAUSAL", "bias_gradient": False},
    ),
    "temperature": (softmax_of(lambda s, bias, _: hide(s * bias[:, :1, :1])), CAUSAL),
    "padded temperature": (
        softmax_of(lambda s, b, n: hide(s * b[:, :1, :1], causal() & left_padding(n))),
        {"mask": "PADDING_CAUSAL", "bias": None},
    ),
    "shared bias, padded": (
        softmax_of(lambda s, bias, n: s + (bias + hide(0.0, right_padding(n)))),
        {"mask": "PADDING", "bias": (1, H, T + 1, T + 1), "bias_gradient": True},
    ),
    "bias, filled": (
        softmax_of(lambda s, bias, n: s + hide(bias, right_padding(n))),
        {"mask": "PADDING", "bias": (1, H, T + 1, T + 1), "bias_gradient": True},
    ),
    "steep bias, padded": (  # Its largest entries are on the padding, so it cannot stay shared.
        softmax_of(
            lambda s, bias, n: hide(s + bias + 30.0 * (jnp.arange(T) > 8), right_padding(n))
        ),
        {"bias": (B, H, T + 1, T + 1), "bias_gradient": True},
    ),
    "a bias that only looks like a mask": (
        softmax_of(lambda s, _, n: s + jnp.cos(distance() * n[:, None, None, None])),
        {"bias": (B, 1, T + 1, T + 1), "bias_gradient": False},
    ),
    "a mask for each head": (
        softmax_of(lambda s, bias, _: hide(s, (bias > 0) | (distance() == 0))),
        {"bias": (1, H, T + 1, T + 1), "bias_gradient": False},
    ),
    "infinite under its mask": (
        softmax_of(lambda s, b, _: hide(s + b + 1 / jnp.abs(distance()), distance() != 0)),
        {"bias": (1, H, T + 1, T + 1)},
    ),
    "not a number on the padding": (
        twice_masked(lambda s, m: jax.nn.softmax(hide(s + hide(BIAS, m, jnp.nan), m))),
        {"bias_gradient": False},
    ),
    "clipped": (
        softmax_of(lambda s, _, n: jnp.clip(s - 1e10 * ~(causal() & left_padding(n)), -1e8, 1e8)),
        {"mask": "PADDING_CAUSAL", "bias": None},
    ),
    "masked again by a product": (
        twice_masked(lambda s, m: jax.nn.softmax(hide(s, m)) * m),
        {"mask": "PADDING_CAUSAL", "bias": None},
    ),
    "added, then zeroed": (
        twice_masked(lambda s, m: hide(jax.nn.softmax(s + hide(0.0, m)), m, 0)),
        {"mask": "PADDING_CAUSAL", "bias": None},
    ),
    "a window of positions": (softmax_of(by_positions), {"window": 4, "bias": None}),
    "head mask": (
        between(lambda s, b, _: jnp.einsum("bhts,h->bhts", jax.nn.softmax(hide(s)), b[:, 0, 0])),
        CAUSAL,
    ),
    "gated rows": (between(lambda s, b, _: jax.nn.softmax(s) / (2 + b[..., :1] ** 2)), NO_MASK),
    "image": (on_a_grid, {"shapes": ((B, 12, 1, D),) * 2, "bias": None}),
    "image, biased and padded": (
        lambda q, k, v, b, n: on_a_grid(q, k, v, b, n, masked=True),
        {"bias": (1, 1, 12, 12), "bias_gradient": True},
    ),
    "one array thrice": (
        lambda q, _, __, *rest: softmax_of(lambda s, _, n: hide(s, left_padding(n)))(
            q, q, q, *rest
        ),
        OFFSETS,
    ),
    "shared queries": (
        lambda q, k, v, _, n: dpa(jnp.broadcast_to(q[0], q.shape), k, v, mask=left_padding(n)),
        OFFSETS,
    ),
}

# The signature of a user's kernel has no place for these.
FOR_CUDNN = {
    "soft cap": (softmax_of(lambda s, *_: hide(2 * jnp.tanh(s / 2))), {"capped": True}),
    "soft cap in a window": (
        softmax_of(lambda s, *_: hide(jnp.tanh(s) * 3, causal() & (distance() < 6))),
        {"capped": True},
    ),
    "padded soft cap": (
        softmax_of(lambda s, _, n: hide(2 * jnp.tanh(s / 2), causal() & left_padding(n))),
        {"capped": True},
    ),
    "soft cap with holes": (
        softmax_of(lambda s, _, n: hide(jnp.tanh(s), (distance() % 3 == 1) & left_padding(n))),
        {"capped": True},
    ),
}

# In each, some queries see no key.
FULLY_MASKED = {
    "one mask": softmax_of(lambda s, _, n: hide(s, causal() & left_padding(n))),
    "two fills": softmax_of(lambda s, _, n: hide(hide(s, fill=-1e9), left_padding(n))),
    "added": softmax_of(lambda s, _, n: hide(s, fill=-1e4) - 1e9 * ~left_padding(n)),
    "absorbed": softmax_of(lambda s, _, n: s + hide(0.0, causal() & left_padding(n), -1e10)),
    "absorbed with a bias": softmax_of(
        lambda s, b, n: s + (b - 1e10 * ~(right_padding(n) & right_padding(n).mT))
    ),
    "not quite absorbed": softmax_of(lambda s, _, n: s - 2.0**24 * ~(causal() & left_padding(n))),
    "bias after the mask": softmax_of(
        lambda s, b, n: hide(s, causal() & left_padding(n), -1e4) + b
    ),
    "added twice": softmax_of(lambda s, _, n: s + (hide(0.0) + hide(0.0, left_padding(n)))),
    "a whole example": softmax_of(lambda s, _, n: hide(s, right_padding(n - 9))),
    "mildly added": softmax_of(lambda s, _, n: s - 1e4 * ~(causal() & left_padding(n))),
    "zeros": between(lambda s, _, n: jax.nn.softmax(s, where=causal() & left_padding(n))),
    "constant": softmax_of(lambda s, *_: hide(s, distance() > 0)),
    "no maximum": between(lambda s, _, n: by_reciprocal(hide(s, causal() & left_padding(n)))),
    "zeroed twice": between(lambda s, _, n: zeroed_twice(s, causal() & left_padding(n))),
    "infinite": softmax_of(lambda s, _, n: hide(s, causal() & left_padding(n), -jnp.inf)),
}

# name: (attention, why no kernel takes it)
FOR_BLOCKS = {
    "cap and bias": (softmax_of(lambda s, b, _: hide(2 * jnp.tanh(s / 2) + b)), "soft-caps"),
    "cap after mask": (softmax_of(lambda s, *_: 2 * jnp.tanh(hide(s))), "soft-caps"),
    "mask by minimum": (
        softmax_of(lambda s, _, n: hide(jnp.minimum(s, hide(1e30, left_padding(n))))),
        "applies min",
    ),
    "mild mask": (softmax_of(lambda s, *_: hide(s, fill=-2.0)), "masked keys"),
    "dropout": (between(dropout), "dropout"),
    "masked weights": (between(lambda s, *_: jax.nn.softmax(s) * causal()), "changes its weights"),
    "divided, then zeroed": (
        between(lambda s, _, n: divided_then_zeroed(s, right_padding(n - 9))),
        "changes its weights",
    ),
    "clipped near": (softmax_of(lambda s, *_: jnp.maximum(hide(s), -3.0)), "applies max"),
    "clipped, then scaled": (softmax_of(lambda s, *_: jnp.maximum(hide(s), -1e8) / 1e8), "applies"),
    "sink": (between(with_sink), "not a plain softmax"),
    "own rule": (softmax_of(lambda s, *_: hide(steep(s))), "custom_jvp"),
    "no gradient": (softmax_of(lambda s, b, _: hide(lax.stop_gradient(s) + b)), "stop_gradient"),
    "standardised": (softmax_of(lambda s, *_: hide(s / s.std(-1, keepdims=True))), "its scores"),
    "plus one": (
        between(lambda s, *_: jnp.exp(hide(s)) / (1 + jnp.exp(hide(s)).sum(-1, keepdims=True))),
        "not a plain softmax",
    ),
    "over heads too": (between(lambda s, *_: jax.nn.softmax(hide(s), (1, 3))), "not a plain"),
}
