"""Small models from each library, written with no casts and no knowledge of autoprec.

`MODELS[name]()` returns a `Model`. Trace with `model.shapes()`; it compiles nothing.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax

from tests.optional import nnx

BATCH, LENGTH, WIDTH, HEADS, VOCAB, LAYERS = 2, 8, 16, 2, 12, 2
TOKENS, TARGETS = np.random.default_rng(0).integers(VOCAB, size=(2, BATCH, LENGTH), dtype=np.int32)


class Model(NamedTuple):
    init: Callable  # () -> params
    loss: Callable  # params -> a scalar, on a fixed batch

    def shapes(self):
        return jax.eval_shape(self.init)


def cross_entropy(logits, labels=TARGETS):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def from_haiku(forward, inputs, labels):
    """Any state starts from zeros at each call."""
    model = hk.without_apply_rng(hk.transform_with_state(forward))
    state = jax.eval_shape(model.init, jax.random.key(0), inputs)[1]

    def loss(params):
        zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), state)
        return cross_entropy(model.apply(params, zeros, inputs)[0], labels)

    return Model(lambda: model.init(jax.random.key(0), inputs)[0], loss)


def haiku_resnet18():
    images = np.random.default_rng(0).normal(size=(BATCH, 32, 32, 3)).astype(np.float32)
    return from_haiku(lambda x: hk.nets.ResNet18(VOCAB)(x, is_training=True), images, TARGETS[:, 0])


class HaikuBlock(hk.Module):
    def __call__(self, x):
        init = hk.initializers.VarianceScaling()
        attention = hk.MultiHeadAttention(HEADS, WIDTH // HEADS, w_init=init, name="attention")
        h = hk.LayerNorm(-1, True, True)(x)
        x = x + attention(h, h, h, mask=np.tri(LENGTH, dtype=bool)[None, None])
        mlp = hk.nets.MLP([4 * WIDTH, WIDTH], activation=jax.nn.gelu)
        return x + mlp(hk.LayerNorm(-1, True, True)(x))


def haiku_transformer():
    def forward(tokens):
        positions = hk.get_parameter("positions", (LENGTH, WIDTH), init=jnp.zeros)
        x = hk.Embed(VOCAB, WIDTH)(tokens) + positions
        for i in range(LAYERS):
            x = HaikuBlock(name=f"block_{i}")(x)
        return hk.Linear(VOCAB, name="head")(hk.LayerNorm(-1, True, True)(x))

    return from_haiku(forward, TOKENS, TARGETS)


def haiku_lstm():
    def forward(tokens):
        core = hk.LSTM(WIDTH)
        x = hk.Embed(VOCAB, WIDTH)(tokens)
        x, _ = hk.dynamic_unroll(core, x, core.initial_state(BATCH), time_major=False)
        return hk.Linear(VOCAB, name="head")(x)

    return from_haiku(forward, TOKENS, TARGETS)


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x):
        attention = nn.MultiHeadDotProductAttention(HEADS, name="attention")
        x = x + attention(nn.LayerNorm()(x), mask=nn.make_causal_mask(TOKENS))
        h = nn.Dense(4 * WIDTH, name="up")(nn.LayerNorm()(x))
        return x + nn.Dense(WIDTH, name="down")(nn.gelu(h))


class LinenTransformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(VOCAB, WIDTH)(tokens)
        for i in range(LAYERS):
            x = LinenBlock(name=f"block_{i}")(x)
        return nn.Dense(VOCAB, name="head")(nn.LayerNorm()(x))


def linen_transformer():
    model = LinenTransformer()
    return Model(
        lambda: model.init(jax.random.key(0), TOKENS),
        lambda params: cross_entropy(model.apply(params, TOKENS)),
    )


class NNXBlock(nnx.Module):
    def __init__(self, rngs):
        self.norms = nnx.List(nnx.LayerNorm(WIDTH, rngs=rngs) for _ in range(2))
        self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x):
        x = x + self.attention(self.norms[0](x), mask=nnx.make_causal_mask(TOKENS))
        return x + self.down(nnx.gelu(self.up(self.norms[1](x))))


class NNXTransformer(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCAB, WIDTH, rngs=rngs)
        self.blocks = nnx.List(NNXBlock(rngs) for _ in range(LAYERS))
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.head = nnx.Linear(WIDTH, VOCAB, rngs=rngs)

    def __call__(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def nnx_transformer():
    graphdef, _ = nnx.split(nnx.eval_shape(lambda: NNXTransformer(nnx.Rngs(0))))
    return Model(
        lambda: nnx.state(NNXTransformer(nnx.Rngs(0))),
        lambda params: cross_entropy(nnx.merge(graphdef, params)(TOKENS)),
    )


class EquinoxBlock(eqx.Module):
    norms: list
    attention: eqx.nn.MultiheadAttention
    mlp: eqx.nn.MLP

    def __init__(self, key):
        keys = jax.random.split(key)
        self.norms = [eqx.nn.LayerNorm(WIDTH) for _ in range(2)]
        self.attention = eqx.nn.MultiheadAttention(HEADS, WIDTH, key=keys[0])
        self.mlp = eqx.nn.MLP(WIDTH, WIDTH, 4 * WIDTH, 1, jax.nn.gelu, key=keys[1])

    def __call__(self, x):
        h = jax.vmap(self.norms[0])(x)
        x = x + self.attention(h, h, h, mask=np.tri(LENGTH, dtype=bool))
        return x + jax.vmap(self.mlp)(jax.vmap(self.norms[1])(x))


class EquinoxTransformer(eqx.Module):
    embed: eqx.nn.Embedding
    blocks: list
    norm: eqx.nn.LayerNorm
    head: eqx.nn.Linear

    def __init__(self, key):
        keys = jax.random.split(key, LAYERS + 2)
        self.embed = eqx.nn.Embedding(VOCAB, WIDTH, key=keys[0])
        self.blocks = [EquinoxBlock(key) for key in keys[2:]]
        self.norm = eqx.nn.LayerNorm(WIDTH)
        self.head = eqx.nn.Linear(WIDTH, VOCAB, key=keys[1])

    def __call__(self, tokens):
        x = jax.vmap(self.embed)(tokens)
        for block in self.blocks:
            x = block(x)
        return jax.vmap(self.head)(jax.vmap(self.norm)(x))


def equinox_transformer():
    abstract = eqx.filter_eval_shape(EquinoxTransformer, jax.random.key(0))
    static = eqx.filter(abstract, lambda x: isinstance(x, jax.ShapeDtypeStruct), inverse=True)
    return Model(
        lambda: eqx.filter(EquinoxTransformer(jax.random.key(0)), eqx.is_array),
        lambda params: cross_entropy(jax.vmap(eqx.combine(params, static))(TOKENS)),
    )


MODELS = {
    build.__name__: build
    for build in (
        haiku_resnet18,
        haiku_transformer,
        haiku_lstm,
        linen_transformer,
        nnx_transformer,
        equinox_transformer,
    )
}
