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


def in_equinox():
    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(8, "b", momentum=0.9, mode="batch")
    return lambda state, h: jax.vmap(norm, (0, None), (0, None), "b")(h, state)[1], state


def by_hand(blend):
    return lambda: (lambda old, h: blend(old, h.mean(0)), jnp.zeros(8))


LIBRARIES = {"haiku": in_haiku, "linen": in_linen, "nnx": in_nnx, "equinox": in_equinox}
BY_HAND = {
    "weighted": by_hand(lambda old, new: 0.9 * old + 0.1 * new),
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


def test_a_blend_that_a_layer_reads_still_shows_the_overflow():
    @autoprec.autocast("fp16")
    def loss(x):
        h = x @ W
        return (h * (0.9 * jnp.ones(8) + 0.1 * h.mean(0)))[1:].sum()

    assert not np.isfinite(jax.jit(loss)(X.at[0, 0].set(1e5)))
