"""GPT-2 with no dropout, at its real size and at that of nanoGPT's shakespeare_char."""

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
    heads: int = 6
    width: int = 384
    context: int = 256
    batch: int = 64
    vocab: int = 65
    scan: bool = False


def init(config: Config, key: jax.Array) -> tuple[Any, jax.Array]:
    width = config.width

    def dense(n_in: int, n_out: int) -> tuple[Any, Any]:
        return shaped(n_in * width, n_out * width), shaped(n_out * width)

    gain = shaped(width)
    block = {"ln1": gain, "qkv": dense(1, 3), "out": dense(1, 1)}
    block |= {"ln2": gain, "up": dense(1, 4), "down": dense(4, 1)}
    shapes = {
        "tokens": shaped(config.vocab, width),
        "positions": shaped(config.context, width),
        "ln": gain,
        "blocks": [block] * config.layers,
    }
    key, text_key = jax.random.split(key)
    params = normal_like(shapes, key, std=0.02)
    params["ln"] += 1
    for p in params["blocks"]:
        p["ln1"] += 1
        p["ln2"] += 1
    if config.scan:
        params["blocks"] = jax.tree.map(lambda *layers: jnp.stack(layers), *params["blocks"])
    return params, jax.random.randint(text_key, (config.batch, config.context + 1), 0, config.vocab)


def loss(config: Config, params: Any, text: jax.Array, casts: Casts) -> jax.Array:
    def biased(x: jax.Array, bias: jax.Array) -> jax.Array:
        return cast(x, casts.pointwise) + cast(bias, casts.pointwise)

    def dense(x: jax.Array, p: Any) -> jax.Array:
        return biased(casts.dot(x, p[0]), p[1])

    @casts.island
    def norm(x: jax.Array, gain: jax.Array) -> jax.Array:
        x = cast(x, casts.sensitive)
        x = (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * cast(gain, casts.sensitive)

    @casts.island
    def activate(x: jax.Array, bias: jax.Array) -> jax.Array:
        return jax.nn.gelu(biased(x, bias))

    def block(x: jax.Array, p: Any) -> jax.Array:
        qkv = cast(dense(norm(x, p["ln1"]), p["qkv"]), casts.matmul)
        q, k, v = (a.reshape(*x.shape[:2], config.heads, -1) for a in jnp.split(qkv, 3, -1))
        x = cast(x + dense(casts.attend(q, k, v).reshape(x.shape), p["out"]), casts.residual)
        h = activate(casts.dot(norm(x, p["ln2"]), p["up"][0]), p["up"][1])
        return cast(x + dense(h, p["down"]), casts.residual)

    x = cast(params["tokens"][text[:, :-1]] + params["positions"], casts.residual)
    if config.scan:
        x, _ = jax.lax.scan(lambda x, p: (block(x, p), None), x, params["blocks"])
    else:
        x = functools.reduce(block, params["blocks"], x)
    return casts.head_loss(norm(x, params["ln"]), params["tokens"].T, text[:, 1:])


TINY = Config(layers=1, heads=2, width=16, context=8, batch=2)
GPT2 = Model(
    init,
    hand_cast_losses(loss, *REAL_SIZE_ROWS),
    {
        "full": Config(layers=12, heads=12, width=768, context=1024, batch=16, vocab=50304),
        "small": Config(layers=2, heads=2, width=128, context=512, batch=4, vocab=8192),
        "tiny": TINY,
    },
)
LONG = Model(
    init,
    GPT2.losses,
    {
        "full": Config(layers=4, heads=12, width=768, context=8192, batch=2, vocab=50304),
        "small": Config(layers=2, heads=2, width=128, context=2048, batch=1, vocab=8192),
        "tiny": TINY,
    },
)
_WIDE = Config(layers=4, heads=16, width=2048, context=2048, batch=8, vocab=128256)
WIDE = Model(init, GPT2.losses, {**GPT2.configs, "full": _WIDE})
MODEL = Model(
    init,
    hand_cast_losses(
        loss,
        *("float32", "matmul_only", "matmul_only_recompute", "torch_like", "hand_tuned"),
        *("hand_tuned_recompute", "all_bf16", "jmp", "torch_like_cudnn", "expert"),
    ),
    {
        "full": Config(),
        "small": Config(layers=4, heads=4, width=128, context=64, batch=8),
        "tiny": TINY,
    },
)
SCANNED = Model(
    init,
    hand_cast_losses(
        loss, "float32", "torch_like", "hand_tuned", "hand_tuned_recompute", "jmp", "expert"
    ),
    {
        size: dataclasses.replace(config, layers=2 * config.layers, scan=True)
        for size, config in MODEL.configs.items()
    },
)
