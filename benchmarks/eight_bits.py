"""Two layers of Llama 3 8B on 2 x 4096 tokens: the size at which 8-bit matmuls should pay."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

import autoprec
from benchmarks import h100, targets
from benchmarks.models.base import BF16, F32, shaped

WIDTH, HIDDEN, KEYS, HEAD = 4096, 14336, 1024, 128
ROWS = ("expert", *targets.EIGHT_BITS)


def shapes() -> tuple[Any, Any]:
    """Returns the parameters and the input."""
    layer = {name: shaped(WIDTH, WIDTH) for name in "qo"}
    layer |= {name: shaped(WIDTH, KEYS) for name in "kv"}
    layer |= {name: shaped(WIDTH, HIDDEN) for name in ("gate", "up")}
    layer |= {"down": shaped(HIDDEN, WIDTH), "norm1": shaped(WIDTH), "norm2": shaped(WIDTH)}
    return [layer] * 2, shaped(2, 4096, WIDTH)


def loss(params: Any, x: jax.Array, *, by_hand: bool = False) -> jax.Array:
    """By hand it is all in bf16, with cuDNN, and with checkpoints around its cheap ops."""
    dtype, kernel = (BF16, "cudnn") if by_hand else (F32, "xla")
    cheap: Callable[..., Any] = jax.checkpoint if by_hand else lambda fn: fn

    def dot(x: jax.Array, w: jax.Array) -> jax.Array:
        return x @ w.astype(dtype)

    x = x.astype(dtype)
    for p in params:
        h = cheap(_norm)(x, p["norm1"])
        q, k, v = (dot(h, p[name]).reshape(*x.shape[:2], -1, HEAD) for name in "qkv")
        q, k = _rotated(q), _rotated(k)
        h = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=kernel)
        x += dot(h.reshape(x.shape), p["o"])
        h = cheap(_norm)(x, p["norm2"])
        x += dot(cheap(_swiglu)(dot(h, p["gate"]), dot(h, p["up"])), p["down"])
    return jnp.mean(jnp.square(x.astype(F32)))


def _norm(x: jax.Array, gain: jax.Array) -> jax.Array:
    wide = x.astype(F32)
    scale = jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-6)
    return (wide * scale * gain).astype(x.dtype)


def _swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    return jax.nn.silu(gate) * up


def _rotated(x: jax.Array) -> jax.Array:
    speeds = 5e5 ** -jnp.linspace(0, 1, HEAD // 2, endpoint=False)
    angles = jnp.arange(x.shape[1])[:, None, None] * speeds
    (a, b), cos, sin = jnp.split(x.astype(F32), 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def cost(row: str) -> dict[str, float]:
    """Returns a row's figures from an H100 compile."""
    fn = functools.partial(loss, by_hand=True) if row == "expert" else autoprec.autocast(row)(loss)
    figures = h100.compile_cost(jax.value_and_grad(fn), *shapes()).figures
    print(f"eight_bits: {row}, {h100.SHOWN.format_map(figures)}", flush=True)
    return figures


def of_results(results: Mapping[str, Mapping[str, float]]) -> Iterator[targets.Target]:
    """Yields the targets, if the rows were measured."""
    for row, (limit, aim) in targets.EIGHT_BITS.items() if results else ():
        ratio = results[row]["modelled time"] / results["expert"]["modelled time"]
        yield targets.Target(
            f"eight_bits: {row} / expert, modelled time (aim: {aim})", ratio, limit
        )
