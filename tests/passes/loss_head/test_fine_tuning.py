"""The losses of fine-tuning and distillation, each written plainly from its paper."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.nn import log_sigmoid, log_softmax, softmax

import autoprec
from tests.passes.loss_head.helpers import (
    BATCH,
    TIME,
    VOCAB,
    WIDTH,
    W,
    X,
    Y,
    ce,
    check,
    holds_logits,
    in_block,
    rounded,
    with_grads,
)

OTHER = rounded(3, BATCH, TIME, WIDTH), rounded(4, WIDTH, VOCAB) / 2  # A teacher, or a reference
ANSWER = np.float32(np.arange(TIME) >= np.array([[3], [5], [2], [9]]))


def picked(logits, labels):
    return jnp.take_along_axis(log_softmax(logits), labels[..., None], -1)[..., 0]


def totals(logits, labels):
    return (picked(logits, labels) * ANSWER).sum(-1)


def means(logits, labels):
    return totals(logits, labels) / ANSWER.sum(-1)


def dpo(z, t, y):
    gains = totals(z, y) - totals(t, y)
    return -log_sigmoid(0.1 * (gains[:2] - gains[2:])).mean()


def dpo_in_pairs(z, t, y):
    pairs = (totals(z, y) - totals(t, y)).reshape(2, 2)
    return -log_sigmoid(0.1 * (pairs[:, 0] - pairs[:, 1])).mean()


def dpo_on_sliced_logits(z, t, y):
    chosen, rejected = ((ce(t[s], y[s]) - ce(z[s], y[s])).sum(-1) for s in (slice(2), slice(2, 4)))
    return -log_sigmoid(0.1 * (chosen - rejected)).mean()


def orpo(z, _, y):
    likelihood = means(z, y)
    odds = likelihood - jnp.log1p(-jnp.exp(likelihood))
    return -likelihood[:2].mean() - 0.5 * log_sigmoid(odds[:2] - odds[2:]).mean()


def simpo(z, _, y):
    likelihood = means(z, y)
    return -log_sigmoid(2 * (likelihood[:2] - likelihood[2:]) - 1).mean()


def kto(z, t, y):
    """The reference point pairs each prompt with the next example's answer."""
    others = jnp.roll(y, 1, 0)
    point = lax.stop_gradient(jnp.maximum((totals(z, others) - totals(t, others)).mean(), 0))
    signs = np.float32([1, -1, 1, -1])
    return (1 - jax.nn.sigmoid(0.1 * signs * (totals(z, y) - totals(t, y) - point))).mean()


def grpo(z, t, y):
    """Only the tokens of highest entropy are trained on."""
    new, reference, advantages = picked(z, y), picked(t, y), np.float32([[1], [-2], [0.5], [0.5]])
    entropy = lax.stop_gradient(-(softmax(z) * log_softmax(z)).sum(-1))
    ratio = jnp.exp(new - (lax.stop_gradient(new) + np.linspace(-0.45, 0.45, TIME, dtype="f")))
    gain = jnp.minimum(ratio * advantages, jnp.clip(ratio, 0.8, 1.2) * advantages)
    gain *= entropy >= jnp.quantile(entropy, 0.7)
    drift = jnp.exp(reference - new) - (reference - new) - 1
    return (((0.04 * drift - gain) * ANSWER).sum(-1) / ANSWER.sum(-1)).mean()


def kl(z, t):
    return (softmax(t) * (log_softmax(t) - log_softmax(z))).sum(-1)


def distillation(z, t, y):
    return 4 * kl(z / 2, t / 2).mean() + ce(z, y).mean()


def distillation_by_token(z, t, y):
    return (kl(z, t) + ce(z, y)).mean()


def jensen_shannon(z, t, _):
    a, b = log_softmax(z), log_softmax(t)
    mix = jax.nn.logsumexp(jnp.stack([a, b]), 0) - jnp.log(2.0)
    return (jnp.exp(a) * (a - mix) + jnp.exp(b) * (b - mix)).sum(-1).mean() / 2


def with_rule(change):
    """Returns a cross-entropy with a z-loss, whose rule is applied to `change` of its cotangent."""

    def forward(logits, targets, weight):
        total = jax.nn.logsumexp(logits, -1)
        loss = total - (targets * logits).sum(-1) + weight * total**2
        return (loss, weight * total**2), (jnp.exp(logits - total[..., None]), targets, total)

    def backward(saved, cotangents):
        (p, targets, total), g = saved, change(cotangents[0])[..., None]
        return g * (p * (1 + 0.02 * total[..., None]) - targets), jnp.zeros_like(targets), 0.0

    entropy = jax.custom_vjp(lambda *args: forward(*args)[0])
    entropy.defvjp(forward, backward)
    return lambda z, _, y: entropy(z, jax.nn.one_hot(y, VOCAB), 0.01)[0].mean()


# name: (loss, how many matmuls of the head's size it may take)
LOSSES = {
    "dpo": (dpo, 5),
    "dpo in pairs": (dpo_in_pairs, 5),
    "dpo on sliced logits": (dpo_on_sliced_logits, 5),
    "orpo": (orpo, 4),
    "simpo": (simpo, 4),
    "kto": (kto, 5),
    "grpo": (grpo, 5),
    "distillation": (distillation, 4),
    "distillation by token": (distillation_by_token, 4),
    "jensen-shannon": (jensen_shannon, 4),
    "own rule": (with_rule(lambda g: g), 3),
    "a rule that is not the derivative": (with_rule(lambda g: 3 * g), 3),
    "a rule that clips": (with_rule(lambda g: jnp.clip(g, -0.02, 0.02)), 4),
}


def with_heads(loss):
    return lambda x, w, y: loss(x @ w, lax.stop_gradient(jnp.matmul(*OTHER)), y)


def head_matmuls(fn, *args):
    return autoprec.explain(with_grads(fn))(*args).matmul_flops / (2 * X.size * VOCAB)


@pytest.mark.parametrize("name", LOSSES)
def test_it_is_chunked_in_few_matmuls(name):
    loss, most = LOSSES[name]
    cast = autoprec.autocast("bf16")(with_heads(loss))
    rows = BATCH * TIME // (1 if name == "jensen-shannon" else 2)  # That stacks two chunks.
    assert not holds_logits(check(cast, with_heads(loss)), rows)
    assert head_matmuls(cast, X, W, Y) <= most


def test_a_rule_that_mixes_rows_is_left_whole():
    loss = with_heads(with_rule(lambda g: g * jnp.cumsum(g).reshape(g.shape)))
    assert holds_logits(check(autoprec.autocast("bf16")(loss), loss))


def test_a_rule_that_counts_rows_is_left_whole():
    loss = with_heads(with_rule(lambda g: g * jnp.arange(g.size).reshape(g.shape)))
    assert holds_logits(check(autoprec.autocast("bf16")(loss), loss))


def test_a_loss_and_its_metrics_in_a_block_take_one_pass():
    def measured(x, w, y):
        z = x @ w
        entropy = -(softmax(z) * log_softmax(z)).sum(-1).mean()
        return ce(z, y).mean(), (z.argmax(-1) == y).mean(), entropy, picked(z, y).mean()

    assert not holds_logits(check(in_block(measured), measured))
    assert head_matmuls(in_block(measured), X, W, Y) == 3


@pytest.mark.parametrize("bits", [None, "int8", "fp8"])
def test_a_served_teacher_or_base_is_chunked(bits):
    serve, weights = autoprec.for_inference(lambda w, x: 4 * jnp.tanh(x @ w / 4), "bf16", bits)(
        W, X
    )

    def loss(x, w, y):
        return distillation(x @ w, serve(weights, OTHER[0]), y) + ce(serve(weights, x), y).mean()

    def plain(x, w, y):
        head = weights["values"].astype("f") * weights["scales"] if bits else weights.astype("f")
        teacher, base = (4 * jnp.tanh(h @ head / 4) for h in (OTHER[0], x))
        return distillation(x @ w, teacher, y) + ce(base, y).mean()

    assert not holds_logits(check(autoprec.autocast("bf16")(loss), plain))


def test_explain_opens_with_a_loss_that_is_outside_the_block():
    model = autoprec.autocast("bf16")(jnp.matmul)
    x, w = (jax.ShapeDtypeStruct(x, jnp.float32) for x in ((8192, 256), (256, 32768)))
    report = autoprec.explain(lambda x, w: ce(model(x, w), jnp.arange(8192)).mean())(x, w)
    opening = " ".join(str(report).partition("Narrow:")[0].split())
    assert "1,024 MiB" in opening and "compute the loss inside the block" in opening
