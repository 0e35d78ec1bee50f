"""A chunked head under JAX's transformations, in other formats, and on several devices."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import autoprec
from tests.passes.loss_head.helpers import (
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


def mean(x, w, y):
    return (ce(x @ w, y) * x[..., 0]).mean()


def squares(x, w, y):
    return (ce(x @ w, y).mean(1) ** 2).sum()


def log_probs(x, w, y):
    return -jnp.take_along_axis(jax.nn.log_softmax(x @ w), y[..., None], -1).mean()


def along(fn):
    """Returns the derivative of `fn` in a fixed direction, as a function like it."""
    return lambda x, w, y: jax.jvp(lambda x, w: fn(x, w, y), (x, w), (X[::-1], W[::-1]))[1]


def gradient(fn):
    return lambda x, w, y: jax.grad(fn, 1)(x, w, y)


def mapped(fn):
    return lambda x, w, y: jax.vmap(fn, (0, None, None))(jnp.stack([x, -x]), w, y)


def looped(fn):
    return lambda x, w, y: jax.lax.map(lambda x: fn(x, w, y), jnp.stack([x, -x]))


TRANSFORMS = {
    "grad_of_jvp": along,
    "grad_of_grad": gradient,
    "grad_of_vmap": mapped,
    "grad_of_scan_of_remat": lambda fn: looped(jax.checkpoint(fn)),
}


@pytest.mark.parametrize(
    ("name", "loss"),
    [*((name, mean) for name in TRANSFORMS), *(("grad_of_grad", x) for x in (squares, log_probs))],
)
def test_it_stays_chunked_under(name, loss):
    transform = TRANSFORMS[name]
    lowered = check(transform(in_block(loss)), transform(loss), values=2**-6, grads=2**-6)
    assert not holds_logits(lowered)


def test_it_is_chunked_in_a_body():
    assert not holds_logits(jax.jit(with_grads(in_block(looped(mean)))).lower(X, W, Y))


def test_a_weight_shared_under_vmap_has_one_gradient():
    lowered = jax.jit(with_grads(mapped(in_block(mean)))).lower(X, W, Y)
    assert f"2x8x{VOCAB}x" not in lowered.as_text()


def test_fp16_gradients_get_the_loss_scale_before_they_are_rounded():
    def loss(x, w, y):
        return (ce(x @ w, y) * 2.0**-28).sum()

    def scaled(fn):
        return lambda *args: 2.0**28 * fn(*args)

    lowered = check(scaled(in_block(loss, "fp16")), scaled(loss), grads=2**-10)
    assert not holds_logits(lowered)


def test_fp8_runs_all_three_matmuls():
    policy = autoprec.get_policy(autoprec.FP8(min_size=1))
    lowered = check(in_block(mean, policy), mean, values=2**-3, grads=2**-2)  # e5m2 has two bits.
    assert not holds_logits(lowered)
    assert matmuls(lowered) == 3
    assert "f8E5M2" in lowered.as_text()


def test_delayed_scaling_sees_the_gradient_of_every_chunk():
    def history(**options):
        recipe = autoprec.FP8(gradients=autoprec.Scaled("e5m2", history=1), min_size=1)
        loss = in_block(mean, autoprec.get_policy(recipe, **options))
        step = autoprec.delayed_scaling(jax.grad(loss, 1))
        return jax.jit(step)(step.init(X, W, Y), X, W, Y)[1]

    assert_close(history(), history(chunk_logits=False), 2**-7)


LAYOUTS = {  # name: (the rows, the weight)
    "batch": (P("x"), P()),
    "sequence": (P(None, "x"), P()),
    "vocabulary": (P(), P(None, "x")),
}


@pytest.mark.parametrize(
    ("layout", "kind"), [("batch", "Explicit"), ("sequence", "Auto"), ("vocabulary", "Auto")]
)
def test_sharded_logits_are_not_gathered(layout, kind):
    def loss(x, w, y):
        log_probs = jax.nn.log_softmax(x @ w)
        return -(log_probs * (y[..., None] == jnp.arange(VOCAB))).sum(-1).mean()

    mesh = jax.make_mesh((4,), ("x",), (getattr(jax.sharding.AxisType, kind),))
    rows, weight = LAYOUTS[layout]
    with jax.set_mesh(mesh):
        args = jax.device_put((X, W, Y), (rows, weight, rows))
        lowered = check(in_block(loss), loss, args)
    assert not holds_logits(lowered)
    assert not re.search("all-gather|all-to-all|collective-permute", lowered.compile().as_text())


def test_each_device_of_a_shard_map_may_have_its_own_cotangent():
    def sharded(fn):
        def local(x, w, y):
            return fn(jnp.tile(x, (4, 1, 1)), w, jnp.tile(y, (4, 1)))[None]

        mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,))
        return jax.shard_map(local, mesh=mesh, in_specs=(P("x"), P(), P("x")), out_specs=P("x"))

    def loss(x, w, y):
        return ce(jnp.clip(x @ w, max=1 + w[0, 0] ** 2), y).mean()

    assert not holds_logits(check(sharded(in_block(loss)), sharded(loss)))


def test_a_vocabulary_may_be_split_by_hand():
    def loss(x, w, y):
        logits, mine = x @ w, y - VOCAB * jax.lax.axis_index("x")
        logits -= jax.lax.pmax(jax.lax.stop_gradient(logits.max(-1, keepdims=True)), "x")
        picked = jax.lax.psum((logits * jax.nn.one_hot(mine, VOCAB)).sum(-1), "x")
        return (jnp.log(jax.lax.psum(jnp.exp(logits).sum(-1), "x")) - picked).mean()

    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])
    cast = jax.shard_map(
        in_block(loss), mesh=mesh, in_specs=(P(), P(None, "x"), P()), out_specs=P()
    )
    args = X, np.concatenate([W, -W], 1), 2 * Y
    assert not holds_logits(check(cast, lambda x, w, y: ce(x @ w, y).mean(), args), 2 * 60)
