"""GPT-2 in Haiku, with no casts, and a loader for its published weights."""

import dataclasses
from collections.abc import Callable

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pretrained

# The published checkpoints' names for each kind of parameter, where Haiku's differ.
_PARAMETERS = {
    "wte": {"weight": "embeddings"},
    "wpe": {"weight": "embeddings"},
    **{norm: {"weight": "scale", "bias": "offset"} for norm in ("ln_1", "ln_2", "ln_f")},
    **{dense: {"weight": "w", "bias": "b"} for dense in ("c_attn", "c_proj", "c_fc")},
}


@dataclasses.dataclass(frozen=True)
class Config:
    """The fields of a checkpoint's config.json that shape the model."""

    vocab_size: int
    n_positions: int
    n_embd: int
    n_head: int
    n_layer: int
    layer_norm_epsilon: float


def layer_norm(x: jax.Array, config: Config, name: str) -> jax.Array:
    return hk.LayerNorm(-1, True, True, eps=config.layer_norm_epsilon, name=name)(x)


class Attention(hk.Module):
    def __call__(self, x: jax.Array, heads: int) -> jax.Array:
        batch, length, width = x.shape
        qkv = hk.Linear(3 * width, name="c_attn")(x)
        q, k, v = (part.reshape(batch, length, heads, -1) for part in jnp.split(qkv, 3, -1))
        scores = jnp.einsum("bthd,bshd->bhts", q, k) / (width // heads) ** 0.5
        weights = jax.nn.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, -jnp.inf))
        mixed = jnp.einsum("bhts,bshd->bthd", weights, v)
        return hk.Linear(width, name="c_proj")(mixed.reshape(x.shape))


class MLP(hk.Module):
    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = jax.nn.gelu(hk.Linear(4 * x.shape[-1], name="c_fc")(x))
        return hk.Linear(x.shape[-1], name="c_proj")(hidden)


class Block(hk.Module):
    def __call__(self, x: jax.Array, config: Config) -> jax.Array:
        x = x + Attention(name="attn")(layer_norm(x, config, "ln_1"), config.n_head)
        return x + MLP(name="mlp")(layer_norm(x, config, "ln_2"))


class Head(hk.Module):
    """Has no parameters of its own. Being a module lets a rule name it."""

    def __call__(self, x: jax.Array, embeddings: jax.Array) -> jax.Array:
        return x @ embeddings.T


def forward(tokens: jax.Array, config: Config) -> jax.Array:
    """Returns the logits of the next token, for tokens of shape (batch, length)."""
    words = hk.Embed(config.vocab_size, config.n_embd, name="wte")
    positions = hk.Embed(config.n_positions, config.n_embd, name="wpe")
    x = words(tokens) + positions(jnp.arange(tokens.shape[1]))
    for i in range(config.n_layer):
        x = Block(name=f"h_{i}")(x, config)
    return Head(name="lm_head")(layer_norm(x, config, "ln_f"), words.embeddings)


def load(model: str) -> tuple[Config, hk.Params, Callable[[str], list[int]]]:
    """Returns the config, weights and tokenizer in a folder, or on the Hugging Face hub.

    Raises:
        ValueError: If it cannot be had, or is not a GPT-2.
    """
    fields, weights, tokenizer = pretrained.read(model)
    kind = fields.get("model_type"), fields.get("activation_function")
    if kind != ("gpt2", "gelu_new"):
        raise ValueError(f"{model} is a {kind[0]} with {kind[1]}. Use a gpt2 with gelu_new.")
    config = Config(**{field.name: fields[field.name] for field in dataclasses.fields(Config)})

    params: dict[str, dict[str, jax.Array]] = {}
    for key, value in weights.items():
        *path, name = key.removeprefix("transformer.").replace("h.", "h_").split(".")
        # What remains is causal masks, and a copy of the tied embeddings.
        if path[-1] in _PARAMETERS:
            module = params.setdefault("/".join(path), {})
            module[_PARAMETERS[path[-1]][name]] = jnp.asarray(value, np.float32)
    return config, params, lambda text: list(tokenizer.encode(text).ids)
