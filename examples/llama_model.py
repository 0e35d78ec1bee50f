"""Llama in Flax NNX, with no casts, and a loader for its published weights."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from pretrained import ModelError


@dataclasses.dataclass(frozen=True)
class Config:
    """The fields of a checkpoint's config.json that shape the model."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    tie_word_embeddings: bool = False


def rotate(x: jax.Array, theta: float) -> jax.Array:
    """Applies rotary position embeddings to [batch, position, head, feature]."""
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * theta ** (-jnp.arange(half) / half)
    cos, sin, a, b = jnp.cos(angles), jnp.sin(angles), x[..., :half], x[..., half:]
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


class Attention(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        width, size = config.hidden_size, config.head_dim
        queries, keys = config.num_attention_heads * size, config.num_key_value_heads * size
        self.config = config
        self.q_proj = nnx.Linear(width, queries, use_bias=False, rngs=rngs)
        self.k_proj = nnx.Linear(width, keys, use_bias=False, rngs=rngs)
        self.v_proj = nnx.Linear(width, keys, use_bias=False, rngs=rngs)
        self.o_proj = nnx.Linear(queries, width, use_bias=False, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        (batch, length, _), size, theta = x.shape, self.config.head_dim, self.config.rope_theta
        q, k, v = (
            layer(x).reshape(batch, length, -1, size)
            for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k = rotate(q, theta), rotate(k, theta)
        q = q.reshape(batch, length, k.shape[2], -1, size)  # A group of queries shares each key.
        scores = jnp.einsum("bqhgd,bkhd->bhgqk", q, k) / size**0.5
        weights = jax.nn.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, -jnp.inf))
        return self.o_proj(jnp.einsum("bhgqk,bkhd->bqhgd", weights, v).reshape(batch, length, -1))


class MLP(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        width, hidden = config.hidden_size, config.intermediate_size
        self.gate_proj = nnx.Linear(width, hidden, use_bias=False, rngs=rngs)
        self.up_proj = nnx.Linear(width, hidden, use_bias=False, rngs=rngs)
        self.down_proj = nnx.Linear(hidden, width, use_bias=False, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down_proj(jax.nn.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        width, epsilon = config.hidden_size, config.rms_norm_eps
        self.input_layernorm = nnx.RMSNorm(width, epsilon=epsilon, rngs=rngs)
        self.self_attn = Attention(config, rngs)
        self.post_attention_layernorm = nnx.RMSNorm(width, epsilon=epsilon, rngs=rngs)
        self.mlp = MLP(config, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.self_attn(self.input_layernorm(x))
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        width, vocabulary = config.hidden_size, config.vocab_size
        self.config = config
        self.embed_tokens = nnx.Embed(vocabulary, width, rngs=rngs)
        self.layers = nnx.List(Block(config, rngs) for _ in range(config.num_hidden_layers))
        self.norm = nnx.RMSNorm(width, epsilon=config.rms_norm_eps, rngs=rngs)
        if not config.tie_word_embeddings:
            self.lm_head = nnx.Linear(width, vocabulary, use_bias=False, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """Returns the logits of the token that follows each of `tokens`."""
        x = self.embed_tokens(tokens)
        for block in self.layers:
            x = block(x)
        head = self.embed_tokens.attend if self.config.tie_word_embeddings else self.lm_head
        return head(self.norm(x))


def read_config(fields: dict[str, Any]) -> Config:
    """Returns the shape that a config.json describes, unless it asks for something we lack."""
    fields = {name: value for name, value in fields.items() if value is not None}
    fields |= fields.get("rope_parameters", {}) | fields.get("rope_scaling", {})
    plain = {"model_type": "llama", "hidden_act": "silu", "rope_type": "default", "type": "default"}
    for name, value in (plain | {"rope_interleaved": False}).items():
        if fields.get(name, value) != value:
            raise ModelError(f"This example needs {name}={value!r}, and got {fields[name]!r}.")
    names = [field.name for field in dataclasses.fields(Config)]
    if missing := [name for name in names[:5] if name not in fields]:
        raise ModelError(f"The model's config.json has no {missing[0]}, as a Llama's has.")
    fields.setdefault("num_key_value_heads", fields["num_attention_heads"])
    fields.setdefault("head_dim", fields["hidden_size"] // fields["num_attention_heads"])
    return Config(**{name: fields[name] for name in names if name in fields})


def load(config: Config, weights: dict[str, np.ndarray], place: Callable[..., Any]) -> Llama:
    """Returns the model with published weights, which `place` puts on the devices one by one."""
    model = nnx.eval_shape(lambda: Llama(config, nnx.Rngs(0)))
    unused = {name.removeprefix("model."): weight for name, weight in weights.items()}
    for (*path, kind), variable in nnx.to_flat_state(nnx.state(model)):
        name = ".".join([*map(str, path), "weight"])
        if name not in unused:
            raise ModelError(f"The model's files have no {name}, which its config.json calls for.")
        weight = unused.pop(name).T if kind == "kernel" else unused.pop(name)
        if weight.shape != variable.shape:
            raise ModelError(f"The model's {name} does not have the shape that config.json gives.")
        nnx.update(model, nnx.from_flat_state({(*path, kind): place(weight)}))
    # Some checkpoints hold RoPE's frequencies, and a copy of the tied embeddings.
    if extra := [name for name in unused if not name.endswith(("inv_freq", "lm_head.weight"))]:
        raise ModelError(f"This example's Llama has no place for the model's {extra[0]}.")
    return model
