"""Llama in Flax NNX, with no casts, and a loader for its published weights."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from pretrained import ModelError


@dataclasses.dataclass(frozen=True)
class RopeScaling:
    """How Llama 3 slows its rotations, to reach beyond the context that it was first trained on."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclasses.dataclass(frozen=True)
class Config:
    """The fields of a checkpoint's config.json that shape the model.

    With `recompute_layers`, a backward pass keeps only each layer's input, in the weights' dtype.
    """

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
    rope_scaling: RopeScaling | None = None
    tie_word_embeddings: bool = False
    recompute_layers: bool = False


KeysValues = tuple[jax.Array, jax.Array]  # Each is [batch, slot, head, feature].


class Cache(NamedTuple):
    """What decoding keeps of earlier tokens, which fill the first `used` slots of each row."""

    layers: list[KeysValues]
    documents: jax.Array
    used: jax.Array


def empty_cache(config: Config, batch: int, slots: int) -> Cache:
    """Returns a cache with room for `slots` tokens in each row, padding included."""
    shape = batch, slots, config.num_key_value_heads, config.head_dim
    layers = [(jnp.zeros(shape), jnp.zeros(shape)) for _ in range(config.num_hidden_layers)]
    return Cache(layers, jnp.zeros((batch, slots), int), jnp.zeros((), int))


def frequencies(config: Config) -> jax.Array:
    """Returns the angle by which each pair of a head's features turns from token to token."""
    half, scaling = config.head_dim // 2, config.rope_scaling
    plain = config.rope_theta ** (-jnp.arange(half) / half)
    if scaling is None:
        return plain
    # Pairs that turn often within the first context keep their speed. The slowest lose `factor`.
    turns = plain * scaling.original_max_position_embeddings / (2 * jnp.pi)
    low, high = scaling.low_freq_factor, scaling.high_freq_factor
    kept = jnp.clip((turns - low) / (high - low), 0, 1)
    return kept * plain + (1 - kept) * plain / scaling.factor


def rotate(x: jax.Array, angles: jax.Array) -> jax.Array:
    """Applies rotary position embeddings to [batch, position, head, feature]."""
    half = x.shape[-1] // 2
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

    def __call__(
        self,
        x: jax.Array,
        mask: jax.Array,
        angles: jax.Array,
        past: KeysValues | None = None,
        slots: jax.Array | None = None,
    ) -> tuple[jax.Array, KeysValues]:
        """Also returns the keys and values: those of `x`, written into `slots` of any `past`."""
        (batch, length, _), size = x.shape, self.config.head_dim
        q, k, v = (
            layer(x).reshape(batch, length, -1, size)
            for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k = rotate(q, angles), rotate(k, angles)
        if past is not None:
            k, v = past[0].at[:, slots].set(k), past[1].at[:, slots].set(v)
        q = q.reshape(batch, length, k.shape[2], -1, size)  # A group of queries shares each key.
        scores = jnp.einsum("bqhgd,bkhd->bhgqk", q, k) / size**0.5
        weights = jax.nn.softmax(jnp.where(mask[:, None, None], scores, -jnp.inf))
        mixed = jnp.einsum("bhgqk,bkhd->bqhgd", weights, v)
        return self.o_proj(mixed.reshape(batch, length, -1)), (k, v)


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

    def __call__(self, x: jax.Array, *attention_args: Any) -> tuple[jax.Array, KeysValues]:
        attended, keys_values = self.self_attn(self.input_layernorm(x), *attention_args)
        x = x + attended
        return x + self.mlp(self.post_attention_layernorm(x)), keys_values


class Llama(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        width, vocabulary = config.hidden_size, config.vocab_size
        self.config = config
        self.embed_tokens = nnx.Embed(vocabulary, width, rngs=rngs)
        self.layers = nnx.List(Block(config, rngs) for _ in range(config.num_hidden_layers))
        self.norm = nnx.RMSNorm(width, epsilon=config.rms_norm_eps, rngs=rngs)
        if not config.tie_word_embeddings:
            self.lm_head = nnx.Linear(width, vocabulary, use_bias=False, rngs=rngs)

    def __call__(
        self,
        tokens: jax.Array,
        documents: jax.Array | None = None,
        positions: jax.Array | None = None,
    ) -> jax.Array:
        """Returns the logits of the token that follows each of `tokens`.

        Args:
            tokens: Integers by row and position, as the other two are.
            documents: A token sees only itself and the earlier ones with the same number. So a
                padding mask of ones and zeros will do. By default, a row is one document.
            positions: By default, they count from 0 in each document.
        """
        mask = jnp.tri(tokens.shape[1], dtype=bool)[None]
        if documents is not None:
            # Padding sees padding, since a softmax over no keys at all would be NaN.
            mask &= documents[:, :, None] == documents[:, None, :]
        return self._run(tokens, mask, positions, [None] * len(self.layers), None)[0]

    def decode(
        self,
        tokens: jax.Array,
        cache: Cache,
        documents: jax.Array | None = None,
        positions: jax.Array | None = None,
    ) -> tuple[jax.Array, Cache]:
        """Returns the logits for `tokens`, which follow those in `cache`, and a cache with both.

        The other arguments describe the new tokens, which are in document 1 by default. If the
        cache has no room for them, the logits are NaN.
        """
        documents = jnp.ones_like(tokens) if documents is None else documents
        slots, size = cache.used + jnp.arange(tokens.shape[1]), cache.documents.shape[1]
        seen = cache.documents.at[:, slots].set(documents)
        mask = (jnp.arange(size) <= slots[:, None]) & (documents[:, :, None] == seen[:, None, :])
        logits, layers = self._run(tokens, mask, positions, cache.layers, slots)
        used = cache.used + tokens.shape[1]
        # JAX drops a write beyond an array's end without a word.
        return jnp.where(used <= size, logits, jnp.nan), Cache(layers, seen, used)

    def _run(
        self,
        tokens: jax.Array,
        mask: jax.Array,
        positions: jax.Array | None,
        pasts: Sequence[KeysValues | None],
        slots: jax.Array | None,
    ) -> tuple[jax.Array, list[KeysValues]]:
        positions = mask.sum(-1) - 1 if positions is None else positions
        angles = positions[..., None, None] * frequencies(self.config)
        x, layers = self.embed_tokens(tokens), []
        call, dtype = Block.__call__, None
        if self.config.recompute_layers:
            call, dtype = jax.checkpoint(call), self.embed_tokens.embedding.dtype
        for block, past in zip(self.layers, pasts, strict=True):
            x, keys_values = call(block, jnp.asarray(x, dtype), mask, angles, past, slots)
            layers.append(keys_values)
        head = self.embed_tokens.attend if self.config.tie_word_embeddings else self.lm_head
        return head(self.norm(x)), layers


def read_rope_scaling(fields: dict[str, Any]) -> RopeScaling | None:
    kinds = [fields.get(name, "default") for name in ("rope_type", "type")]  # New name, and old.
    if (kind := next((x for x in kinds if x != "default"), None)) is None:
        return None
    if kind != "llama3":
        raise ModelError(
            f"This example has no RoPE scaling of rope_type={kind!r}. "
            "Choose a model whose rope_type is 'llama3' or 'default'."
        )
    values = {field.name: fields.get(field.name) for field in dataclasses.fields(RopeScaling)}
    for name, value in values.items():
        if not isinstance(value, int | float) or value <= 0:
            raise ModelError(
                f"The model's RoPE scaling needs a positive {name}, and got {value!r}."
            )
    if values["high_freq_factor"] <= values["low_freq_factor"]:
        raise ModelError("The model's RoPE scaling needs high_freq_factor above low_freq_factor.")
    return RopeScaling(**values)


def read_config(fields: dict[str, Any]) -> Config:
    """Returns the shape that a config.json describes, unless it asks for something we lack."""
    fields = {name: value for name, value in fields.items() if value is not None}
    fields |= fields.get("rope_parameters", {}) | fields.get("rope_scaling", {})
    plain = {"model_type": "llama", "hidden_act": "silu", "rope_interleaved": False}
    for name, value in plain.items():
        if fields.get(name, value) != value:
            raise ModelError(f"This example needs {name}={value!r}, and got {fields[name]!r}.")
    names = [field.name for field in dataclasses.fields(Config)]
    if missing := [name for name in names[:5] if name not in fields]:
        raise ModelError(f"The model's config.json has no {missing[0]}, as a Llama's has.")
    fields.setdefault("num_key_value_heads", fields["num_attention_heads"])
    fields.setdefault("head_dim", fields["hidden_size"] // fields["num_attention_heads"])
    fields["rope_scaling"] = read_rope_scaling(fields)
    return Config(**{name: fields[name] for name in names if name in fields})


def check_fit(config: Config, context: int, tokens: np.ndarray) -> None:
    """Refuses a context that is too long for the model, and tokens that it has no embedding for."""
    if context > config.max_position_embeddings:
        raise ModelError(
            f"--context is more than the model's {config.max_position_embeddings} tokens."
        )
    if (tokens >= config.vocab_size).any():
        raise ModelError(f"The tokenizer has more than the model's {config.vocab_size} tokens.")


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
