"""A character-level GPT with nanoGPT's architecture. It is plain float32 Haiku, with no casts."""

import dataclasses
import math

import haiku as hk
import jax
import jax.numpy as jnp

INIT_STD = 0.02


@dataclasses.dataclass(frozen=True)
class Config:
    vocabulary: int
    layers: int
    heads: int
    width: int
    context: int


def _linear(size: int, name: str, std: float = INIT_STD) -> hk.Linear:
    return hk.Linear(size, with_bias=False, w_init=hk.initializers.RandomNormal(std), name=name)


def _norm(name: str) -> hk.LayerNorm:
    return hk.LayerNorm(-1, create_scale=True, create_offset=False, name=name)


class Block(hk.Module):
    def __init__(self, config: Config, name: str) -> None:
        super().__init__(name)
        self.config = config

    def __call__(self, x: jax.Array) -> jax.Array:
        width = self.config.width
        std = INIT_STD / math.sqrt(2 * self.config.layers)  # For what joins the residual stream.
        qkv = _linear(3 * width, "qkv")(_norm("attention_norm")(x))
        x = x + _linear(width, "attention_out", std)(self._attend(qkv))
        hidden = _linear(4 * width, "mlp_in")(_norm("mlp_norm")(x))
        return x + _linear(width, "mlp_out", std)(jax.nn.gelu(hidden, approximate=False))

    @hk.transparent
    def _attend(self, qkv: jax.Array) -> jax.Array:
        batch, length, _ = qkv.shape
        q, k, v = (x.reshape(batch, length, self.config.heads, -1) for x in jnp.split(qkv, 3, -1))
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(q.shape[-1])
        weights = jax.nn.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, -1e30))
        return jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(batch, length, -1)


class GPT(hk.Module):
    """Maps tokens of shape (batch, length) to the logits of each one's successor."""

    def __init__(self, config: Config) -> None:
        super().__init__("gpt")
        self.config = config

    def __call__(self, tokens: jax.Array) -> jax.Array:
        config, init = self.config, hk.initializers.RandomNormal(INIT_STD)
        embeddings = hk.get_parameter("tokens", (config.vocabulary, config.width), init=init)
        positions = hk.get_parameter("positions", (config.context, config.width), init=init)
        x = embeddings[tokens] + positions[: tokens.shape[1]]
        for layer in range(config.layers):
            x = Block(config, f"block_{layer}")(x)
        x = _norm("final_norm")(x)
        with jax.named_scope("head"):
            return x @ embeddings.T
