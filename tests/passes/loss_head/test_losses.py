"""What a chunked head computes, beside the same function in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import autoprec
from tests.passes.loss_head.helpers import (
    BATCH,
    TIME,
    VOCAB,
    W,
    X,
    Y,
    assert_close,
    ce,
    check,
    holds_logits,
    in_block,
    matmuls,
    with_grads,
)


def plain(x, w, y):
    return ce(x @ w, y).mean()


def smoothed(x, w, y):
    targets = optax.smooth_labels(jax.nn.one_hot(y, VOCAB), 0.1)
    return optax.softmax_cross_entropy(x @ w, targets).mean()


def flat_and_indexed(x, w, y):
    log_probs = jax.nn.log_softmax((x @ w).reshape(-1, VOCAB))
    return -log_probs[jnp.arange(y.size), y.ravel()].mean()


def capped_masked_with_z_loss(x, w, y):
    logits = 5 * jnp.tanh((x @ w + w[0]) / 5)
    weights = (y % 3) * x[..., 0]  # They have a gradient too.
    z_loss = jnp.mean(jax.nn.logsumexp(logits, -1) ** 2)
    return (ce(logits, y) * weights).sum() / jnp.abs(weights).sum() + 0.1 * z_loss


def ignored_labels(x, w, y):
    y = jnp.where(y % 4 == 0, -1000, jnp.where(y % 4 == 1, y - VOCAB, y))  # The gather gives NaN.
    return jnp.where(y == -1000, 0, ce(x @ w, y)).sum()


def banned_tokens(x, w, y):
    logits = jnp.where(jnp.arange(VOCAB) % 2 == y[..., None] % 2, x @ w, -jnp.inf)
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), y[..., None], -1).mean()


def weight_on_the_left(x, w, y):
    return ce(jax.vmap(jax.vmap(lambda h: w.T @ h))(x), y).mean()


def distilled(x, w, y):
    teacher = jax.lax.stop_gradient(x[::-1] @ w)
    return optax.kl_divergence(jax.nn.log_softmax(x @ w), jax.nn.softmax(teacher)).mean()


# name: (the loss, how many matmuls its step takes)
MEANS = {
    "smoothed": (smoothed, 3),
    "flat_and_indexed": (flat_and_indexed, 3),
    "capped_masked_with_z_loss": (capped_masked_with_z_loss, 3),
    "ignored_labels": (ignored_labels, 3),
    "banned_tokens": (banned_tokens, 3),
    "weight_on_the_left": (weight_on_the_left, 3),
    "shifted": (lambda x, w, y: ce((x @ w + w[0])[:, :-1], y[:, 1:]).mean(), 3),
    "sigmoid": (
        lambda x, w, y: optax.sigmoid_binary_cross_entropy(x @ w, jax.nn.one_hot(y, VOCAB)).mean(),
        3,
    ),
    "jits": (lambda x, w, y: jax.jit(ce)(jax.jit(lambda x: x @ w)(x), y).mean(), 3),
    "distilled": (distilled, 4),
    "per_sequence": (lambda x, w, y: jax.nn.log_sigmoid(-ce(x @ w, y).mean(1)).sum(), 4),
    "hardest_tokens": (lambda x, w, y: jnp.sort(ce(x @ w, y).ravel())[-9:].mean(), 4),
}


@pytest.mark.parametrize("name", MEANS)
def test_a_loss_is_chunked_and_agrees_with_float32(name):
    loss, count = MEANS[name]
    lowered = check(in_block(loss), loss)
    assert not holds_logits(lowered)
    assert matmuls(lowered) == count


@jax.custom_jvp
def shares(x):
    return x / x.sum()


shares.defjvp(lambda xs, dots: jax.jvp(lambda x: x / x.sum(), xs, dots))

ACROSS_ROWS = {
    "own_custom_jvp": lambda losses: shares(losses) @ losses,
    "softmax": lambda losses: jax.nn.softmax(losses) @ losses,
    "softmax_axis_0": lambda losses: (jax.nn.softmax(losses.reshape(-1, 2), 0) ** 2).sum(),
    "softmax_twice": lambda losses: jax.nn.softmax(9 * jax.nn.softmax(losses)) @ losses,
    "log_softmax": lambda losses: jax.nn.log_softmax(losses).mean(),
    "two_sorts": lambda losses: jnp.sort(losses)[::2].sum() + (jnp.sort(-losses) * losses).sum(),
    "standardize": lambda losses: jax.nn.standardize(losses).max(),
}


@pytest.mark.parametrize("rule", [False, True])
@pytest.mark.parametrize("name", ACROSS_ROWS)
def test_what_mixes_the_token_losses_spans_every_chunk(name, rule):
    def loss(x, w, y):
        return ACROSS_ROWS[name](ce(x.reshape(y.size, -1) @ w, y.ravel()))

    with jax.softmax_custom_jvp(rule):
        assert not holds_logits(check(autoprec.autocast("bf16")(loss), loss))


def test_the_plain_caster_holds_its_logits_and_rounds_them():
    cast = in_block(plain, autoprec.get_policy("bf16", chunk_logits=False, by_use=False))
    assert holds_logits(jax.jit(with_grads(cast)).lower(X, W, Y))
    assert (
        abs(jax.jit(cast)(X, W, Y) / jax.jit(plain)(X, W, Y) - 1) > 1e-5
    )  # Which `check` refuses.


def test_a_label_out_of_range_gives_what_the_gather_does():
    def loss(x, w, y):
        y = y.at[0, :2].set(jnp.array([VOCAB + 3, -VOCAB - 3]))
        log_probs, modes = jax.nn.log_softmax(x @ w), ("fill", "clip", "promise_in_bounds")
        return jnp.stack([jnp.take_along_axis(log_probs, y[..., None], -1, mode=m) for m in modes])

    assert not holds_logits(check(in_block(loss), loss))


def accuracy(logits, y):
    return (logits.argmax(-1) == y).mean()


def test_an_accuracy_after_the_loss_shares_its_pass():
    def loss(x, w, y):
        logits = x @ w + w[0]
        return ce(logits, y).mean(), accuracy(logits, y)

    lowered = check(in_block(loss), loss)
    assert not holds_logits(lowered)
    assert matmuls(lowered) == 3


def test_all_the_results_of_a_wrapped_function_share_one_pass():
    def loss(x, w, y):
        logits = x @ w
        metrics = accuracy(logits, y), logits.max(), jax.lax.top_k(logits, 3)[1]
        tokens = ce(logits, y)
        rank = (logits > jnp.take_along_axis(logits, y[..., None], -1)).sum(-1)
        z_loss = jnp.mean(jax.nn.logsumexp(logits, -1) ** 2)
        return tokens.mean() + z_loss, (tokens, z_loss, rank, metrics)

    lowered = check(autoprec.autocast("bf16")(loss), loss)
    assert not holds_logits(lowered)
    assert matmuls(lowered) == 3


def test_a_whole_value_is_never_compared_with_a_chunked_one():
    def loss(x, w, y):
        logits = x @ w
        return ce(logits, y).mean(), logits == logits.max(-1, keepdims=True)

    _, is_largest = jax.jit(in_block(loss, autoprec.get_policy("bf16", by_use=False)))(X, W, Y)
    assert np.all(is_largest.any(-1))


def both_ways(x, w, y):
    logits = x.reshape(-1, x.shape[-1]) @ w
    return ce(logits, y.ravel()).mean() + jax.nn.logsumexp(logits, 0).mean()


def centred(x, w, y):
    logits = x @ w
    return ce(logits - logits.mean((0, 1)), y).mean()


def returned(x, w, y):
    logits = x @ w
    return ce(logits, y).mean(), logits


def permuted(x, w, y):
    log_probs = jax.nn.log_softmax((x @ w).reshape(-1, VOCAB))
    return log_probs[jnp.arange(BATCH * TIME)[::-1], y.ravel()].mean()


def scanned(x, w, y):
    logits = x @ w
    return ce(logits, y).mean() + jax.lax.map(jnp.mean, logits).sum()


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        (both_ways, "reads the logits of other rows"),
        (centred, "its reduce_sum reads the logits of other rows"),
        (permuted, "its gather reads the logits of other rows"),
        (returned, "its logits are returned"),
        (scanned, "scan needs its logits whole"),
        (lambda x, w, y: (x @ w)[::-1], "its logits are returned"),
        (lambda x, w, y: ce(x[:1] @ w, y[:1]).mean(), "too small"),
    ],
)
def test_a_near_miss_runs_its_matmul_once_and_says_why(loss, reason):
    cast = autoprec.autocast("bf16")(loss)
    lowered = jax.jit(cast).lower(X, W, Y)
    assert matmuls(lowered) == 1
    assert_close(lowered.compile()(X, W, Y), jax.jit(loss)(X, W, Y), 2**-7)
    assert reason in str(autoprec.explain(cast)(X, W, Y))


def test_explain_gives_the_chunks_or_the_setting_that_turned_them_off():
    def text(**options):
        policy = autoprec.get_policy("bf16", **options)
        return " ".join(str(autoprec.explain(in_block(plain, policy))(X, W, Y)).split())

    assert "4 chunks of 16 rows" in text()
    assert "chunk_logits=False" in text(chunk_logits=False)
    assert "chunks" not in text(recompute=False)


def test_a_wide_layer_with_a_norm_is_no_head():
    def layer(x, w, y):
        h = x @ w
        spread = h.std()
        return (jax.nn.standardize(h) @ w.T).sum(), spread

    assert matmuls(jax.jit(in_block(layer)).lower(X, W, Y)) == 2


def test_logits_that_stay_whole_get_no_scatter():
    def loss(x, w, y):
        return jnp.take_along_axis(jax.nn.log_softmax(x @ w), y[..., None], -1)

    whole = autoprec.autocast(autoprec.get_policy("bf16", chunk_logits=False))(loss)
    lowered = check(whole, loss, (X, W, np.where(np.arange(TIME) == 3, -1, Y)))
    assert holds_logits(lowered) and "scatter" not in lowered.as_text()
    assert "scatter" in jax.jit(with_grads(loss)).lower(X, W, Y).as_text()
