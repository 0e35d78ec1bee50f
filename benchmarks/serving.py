"""One decoding step in float32, under autocast, and with the weights of `for_inference`.

The model is one transformer layer of width 2048 and a tied embedding of 32,000 tokens, at batch 8.
`make check-costs` gives its traffic in an H100 compile, and `make bench-time` its time.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import autoprec
from benchmarks import h100, hlo, tables, targets, timing

STORED = {"for_inference": None, **{f"{x}_weights": x for x in ("int8", "fp8", "int4", "nf4")}}
ROWS = ("float32", "autocast", "hand_bf16", *STORED)


@dataclasses.dataclass(frozen=True)
class Config:
    width: int = 2048
    heads: int = 16
    vocab: int = 32000
    batch: int = 8
    context: int = 32  # Short, so that the figures are about the weights.


TINY = Config(width=16, heads=2, vocab=32, batch=2, context=4)


def shapes(config: Config) -> tuple[Any, ...]:
    """Returns the parameters, the KV cache, the tokens and their position, as shapes."""
    d = config.width
    sizes = {"embed": (config.vocab, d), "gains": (3, d)}
    sizes |= {"qkv": (d, 3 * d), "out": (d, d), "up": (d, 4 * d), "down": (4 * d, d)}
    params = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in sizes.items()}
    cache = (config.batch, config.heads, config.context, d // config.heads)
    tokens, position = (jax.ShapeDtypeStruct(shape, jnp.int32) for shape in (cache[:1], ()))
    return params, [jax.ShapeDtypeStruct(cache, jnp.bfloat16)] * 2, tokens, position


def decode(params: Any, cache: Any, tokens: jax.Array, position: jax.Array) -> Any:
    """Returns the next logits and the new cache. Every row has the same 16-bit cache.

    With no embedding, this is only the dense layers: `tokens` are their input, and nothing attends.
    """

    def dense(x: jax.Array, w: jax.Array) -> jax.Array:
        return (x.astype(w.dtype) @ w).astype(jnp.float32)  # The casts are for `hand_bf16`.

    def norm(x: jax.Array, i: int) -> jax.Array:
        return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6) * params["gains"][i]

    batch, heads, context, size = cache[0].shape
    x = params["embed"][tokens].astype(jnp.float32) if "embed" in params else tokens
    q, *new = jnp.unstack(dense(norm(x, 0), params["qkv"]).reshape(batch, 3, heads, size), axis=1)
    mixed = q + new[0] + new[1]
    if "embed" in params:
        k, v = cache = [
            old.at[:, :, position].set(row.astype(old.dtype))
            for old, row in zip(cache, new, strict=True)
        ]
        scores = jnp.einsum("bhd,bhtd->bht", q, k) / size**0.5
        weights = jax.nn.softmax(jnp.where(jnp.arange(context) <= position, scores, -jnp.inf))
        mixed = jnp.einsum("bht,bhtd->bhd", weights, v)
    x += dense(mixed.reshape(x.shape), params["out"])
    x += dense(jax.nn.gelu(dense(norm(x, 1), params["up"])), params["down"])
    return dense(norm(x, 2), params["embed"].T) if "embed" in params else x, cache


def version(row: str, params: Any, *args: Any) -> tuple[Callable[..., Any], Any]:
    """Returns one row's step and its weights, from arrays or from shapes."""
    if row in STORED:
        return autoprec.for_inference(decode, "bf16", STORED[row])(params, *args)
    if row == "hand_bf16":
        is_abstract = isinstance(params["up"], jax.ShapeDtypeStruct)
        return decode, jax.eval_shape(_by_hand, params) if is_abstract else _by_hand(params)
    return autoprec.autocast("bf16")(decode) if row == "autocast" else decode, params


def _by_hand(params: Any) -> Any:
    return {name: x if name == "gains" else x.astype(jnp.bfloat16) for name, x in params.items()}


def traffic_mib(row: str, *, layers: bool = False) -> float:
    """Returns the bytes that one step's kernels read and write, compiled for an H100."""
    params, *args = shapes(config := Config())
    if layers:
        del params["embed"]
        args[1] = jax.ShapeDtypeStruct((config.batch, config.width), jnp.float32)
    step, weights = version(row, params, *args)
    text = h100.compiled(step, weights, *args, donate_argnums=1).as_text()
    # Looking up eight tokens reads eight rows. The whole table would be a third of the step.
    return hlo.traffic(text, slices=("dynamic-slice", "gather")) / 2**20


def costs() -> Iterator[targets.Target]:
    """Prints each row's traffic, then yields the targets."""
    for part, limits in (("step", targets.DECODING), ("dense layers", targets.DECODING_LAYERS)):
        traffic = {row: traffic_mib(row, layers=part != "step") for row in ROWS}
        _print(f"Traffic of the {part}, MiB", traffic)
        for row, limit in limits.items():
            what = f"decoding: {row} / float32, traffic of the {part}"
            yield targets.Target(what, traffic[row] / traffic["float32"], limit)


def times(config: Config, rounds: int) -> None:
    """Prints each row's time on the default device."""
    rng = np.random.default_rng(0)
    params, *args = jax.tree.map(
        lambda x: jnp.asarray(0.02 * rng.standard_normal(x.shape, np.float32), x.dtype),
        shapes(config),
    )
    steps = {}
    for row in ROWS:
        step, weights = version(row, params, *args)
        steps[row] = timing.waiting(step, weights, *args)
    _print("Step, ms", timing.milliseconds(steps, rounds))


def _print(column: str, figures: dict[str, float]) -> None:
    tables.heading("decoding", column, "Times float32")
    for row, figure in figures.items():
        tables.row(row, f"{figure:.1f}", f"{figure / figures['float32']:.2f}")
