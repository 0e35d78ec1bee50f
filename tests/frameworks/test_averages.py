"""One fp16 overflow, in a step that the optimizer skips, leaves running averages usable."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import autoprec
from tests.engine.transforms import normal
from tests.optional import nnx

KEY, W = jax.random.key(0), normal(0, 16, 8)
X = normal(1, 64, 16) + 1


def in_haiku():
    net = hk.transform_with_state(lambda h: hk.BatchNorm(False, False, 0.9)(h, True))
    return lambda state, h: net.apply({}, state, None, h)[1], net.init(KEY, X @ W)[1]


def in_linen():
    norm = nn.BatchNorm(False, momentum=0.9, use_bias=False, use_scale=False)
    return lambda state, h: norm.apply(state, h, mutable="batch_stats")[1], norm.init(KEY, X @ W)


def in_nnx():
    graph, state = nnx.split(nnx.BatchNorm(8, momentum=0.9, rngs=nnx.Rngs(0)))

    def step(state, h):
        norm = nnx.merge(graph, state, copy=True)
        norm(h)
        return nnx.state(norm)

    return step, state


def in_equinox(mode="batch"):
    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(8, "b", momentum=0.9, mode=mode)
    return lambda state, h: jax.vmap(norm, (0, None), (0, None), "b")(h, state)[1], state


def across_replicas():
    norm = nn.BatchNorm(False, momentum=0.9, use_bias=False, use_scale=False, axis_name="d")
    apply = jax.vmap(lambda s, h: norm.apply(s, h, mutable="batch_stats")[1], (None, 0), None, "d")
    return lambda state, h: apply(state, h.reshape(2, 32, 8)), in_linen()[1]


def twice():
    update, state = in_linen()
    return lambda state, h: update(update(state, h[::-1]), h), state


def by_hand(blend):
    return lambda: (lambda old, h: blend(old, h.mean(0)), jnp.zeros(8))


LIBRARIES = {"haiku": in_haiku, "linen": in_linen, "nnx": in_nnx, "equinox": in_equinox}
BY_HAND = {
    "weighted": by_hand(lambda old, new: 0.9 * old + 0.1 * new),
    "divided": by_hand(lambda old, new: old + (new - old) / 10),
    "one feature": lambda: (lambda old, h: 0.9 * old + 0.1 * h[:, :1].mean(0), jnp.zeros(1)),
    "across replicas": across_replicas,
    "twice": twice,
    "equinox's other mode": lambda: in_equinox("ema"),
    "stepped": by_hand(lambda old, new: old + 0.1 * (new - old)),
}


def after(make, wrap, batches):
    update, state = make()
    step = wrap(autoprec.autocast("fp16")(lambda state, x: update(state, x @ W)))
    for x in batches:
        state = step(state, x)
    return [x for x in jax.tree.leaves(state) if x.shape and x.dtype == jnp.float32]


@pytest.mark.parametrize(
    ("name", "wrap"),
    [*((x, jax.jit) for x in LIBRARIES | BY_HAND), *((x, lambda f: f) for x in LIBRARIES)],
)
def test_an_overflow_leaves_no_trace(name, wrap):
    make = (LIBRARIES | BY_HAND)[name]
    spoilt = X.at[0, 0].set(1e5)
    assert not np.isfinite(autoprec.autocast("fp16")(jnp.matmul)(spoilt, W)[0]).any()
    actual, expected = after(make, wrap, [X, spoilt, 2 * X]), after(make, wrap, [X, 2 * X])
    assert expected
    for got, want in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-6)


def test_an_average_that_its_layer_reads_is_kept_too():
    @jax.jit
    @autoprec.autocast("fp16")
    def step(old, x):
        h = x @ W
        new = 0.9 * old + 0.1 * h.mean(0)
        return new, ((h - new) @ W.T).sum()

    new, loss = step(jnp.ones(8), X.at[0, 0].set(1e5))
    assert (new == 1).all() and not np.isfinite(loss)


def test_haikus_quantiser_starts_its_averages_under_fp16():
    net = autoprec.transform_with_state(
        lambda x: hk.nets.VectorQuantizerEMA(16, 4, 0.25, 0.9)(x, True), "fp16"
    )
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(net.init(KEY, X)))


def test_a_blend_that_is_no_state_still_shows_the_overflow():
    @autoprec.autocast("fp16")
    def loss(x):
        h = x @ W
        return (h * (0.9 * jnp.ones(8) + 0.1 * h.mean(0)))[1:].sum()

    assert not np.isfinite(jax.jit(loss)(X.at[0, 0].set(1e5)))
