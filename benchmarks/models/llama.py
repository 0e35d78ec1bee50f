"""A Llama-style decoder: RMSNorm, rotary positions, grouped queries, SwiGLU and no biases."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.models.base import (
    REAL_SIZE_ROWS,
    Casts,
    Model,
    cast,
    hand_cast_losses,
    normal_like,
    shaped,
)


@dataclasses.dataclass(frozen=True)
class Config:
    layers: int = 6
    heads: int = 8
    kv_heads: int = 4
    width: int = 512
    hidden: int = 1408
    context: int = 512
    batch: int = 32
    vocab: int = 8192


def init(config: Config, key: jax.Array) -> tuple[Any, jax.Array]:
    width, kv_width = config.width, config.width // config.heads * config.kv_heads
    block = {
        "ln1": shaped(width),
        "q": shaped(width, width),
        "k": shaped(width, kv_width),
        "v": shaped(width, kv_width),
        "out": shaped(width, width),
        "ln2": shaped(width),
        "gate": shaped(width, config.hidden),
        "up": shaped(width, config.hidden),
        "down": shaped(config.hidden, width),
    }
    shapes = {
        "tokens": shaped(config.vocab, width),
        "blocks": [block] * config.layers,
        "ln": shaped(width),
        "head": shaped(width, config.vocab),
    }
    key, text_key = jax.random.split(key)
    params = jax.tree.map(lambda p: p + (p.ndim == 1), normal_like(shapes, key, std=0.02))
    return params, jax.random.randint(text_key, (config.batch, config.context + 1), 0, config.vocab)


def loss(config: Config, params: Any, text: jax.Array, casts: Casts) -> jax.Array:
    head_size = config.width // config.heads
    frequencies = 10000.0 ** -(jnp.arange(0, head_size, 2) / head_size)
    angles = jnp.outer(jnp.arange(config.context), frequencies)[:, None]
    cos, sin = jnp.cos(angles), jnp.sin(angles)

    @casts.island
    def norm(x: jax.Array, gain: jax.Array) -> jax.Array:
        x = cast(x, casts.sensitive)
        x *= jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5)
        return x * cast(gain, casts.sensitive)

    @casts.island
    def rotate(x: jax.Array) -> jax.Array:
        # As in transformers, the tables take the dtype of the residual stream.
        c, s = cos.astype(stream.dtype), sin.astype(stream.dtype)
        left, right = jnp.split(x, 2, -1)
        return jnp.concatenate([left * c - right * s, right * c + left * s], -1)

    @casts.island
    def swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
        return jax.nn.silu(cast(gate, casts.pointwise)) * cast(up, casts.pointwise)

    def block(x: jax.Array, p: Any) -> jax.Array:
        h = norm(x, p["ln1"])
        q, k, v = (casts.dot(h, p[name]).reshape(*x.shape[:2], -1, head_size) for name in "qkv")
        x += casts.dot(casts.attend(rotate(q), rotate(k), v).reshape(x.shape), p["out"])
        h = norm(x, p["ln2"])
        return x + casts.dot(swiglu(casts.dot(h, p["gate"]), casts.dot(h, p["up"])), p["down"])

    stream = cast(params["tokens"][text[:, :-1]], casts.residual)
    x = functools.reduce(block, params["blocks"], stream)
    return casts.head_loss(norm(x, params["ln"]), params["head"], text[:, 1:])


MODEL = Model(
    init,
    hand_cast_losses(
        loss, "float32", "torch_like", "hand_tuned", "jmp", "expert", "expert_chunked"
    ),
    {
        "full": Config(),
        "small": Config(
            4, heads=4, kv_heads=2, width=128, hidden=352, context=64, batch=8, vocab=512
        ),
        "tiny": Config(1, heads=2, kv_heads=1, width=16, hidden=32, context=8, batch=2, vocab=32),
    },
)
# The layers and the vocabulary of Llama 3.2 1B, at a quarter of its depth and with its own head.
LARGE = Model(
    init,
    hand_cast_losses(loss, *REAL_SIZE_ROWS),
    {
        "full": Config(
            4, heads=32, kv_heads=8, width=2048, hidden=8192, context=2048, batch=8, vocab=128256
        ),
        "small": Config(
            2, heads=4, kv_heads=1, width=128, hidden=512, context=512, batch=4, vocab=8192
        ),
        "tiny": MODEL.configs["tiny"],
    },
)
