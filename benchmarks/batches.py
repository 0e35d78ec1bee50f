"""Four layers of GPT-2 on the batches of real training: padded, packed, or with dropout.

Each row is the same float32 model under autocast with another mask, compiled for an H100.
`dropout_by_hand` is `dropout` with torch-style casts instead, and its attention written out.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

import autoprec
from autoprec import _jax
from benchmarks import h100, hlo, rows, targets
from benchmarks.models import MODELS, gpt
from benchmarks.models.base import HAND_CASTS, UNCAST, Casts, cast

CONFIG = gpt.Config(layers=4, heads=12, width=768, context=4096, batch=4, vocab=1024)

# Each takes the batch's document numbers, which are 0 on padding.
MASKS: dict[str, Callable[[jax.Array], Any]] = {
    "causal": lambda ids: True,
    "padded": lambda ids: ids[:, None, None] > 0,
    "packed": lambda ids: (ids[:, :, None] == ids[:, None])[:, None],
    "dropout": lambda ids: True,
}
ROWS = ("dropout", "dropout_by_hand", "causal", "padded", "packed", "no_cudnn", "no_cudnn_by_hand")


@dataclasses.dataclass(frozen=True)
class Masked(Casts):
    """Causal attention with one more mask, and perhaps with a dropout key for each layer."""

    mask: Any = True
    keys: Iterator[jax.Array] | None = None

    def attend(self, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        scores = cast(jnp.einsum("bthd,bshd->bhts", q, k), self.sensitive) * q.shape[-1] ** -0.5
        visible = jnp.tri(q.shape[1], dtype=bool) & self.mask
        weights = jax.nn.softmax(jnp.where(visible, scores, -1e30))
        if self.keys:
            kept = jax.random.bernoulli(next(self.keys), 0.9, weights.shape)
            weights = jnp.where(kept, weights / 0.9, 0)
        return jnp.einsum("bhts,bshd->bthd", cast(weights, self.matmul), v)


def step(row: str, config: gpt.Config) -> Callable[..., Any]:
    """Returns a function from parameters, tokens and document numbers to the loss and gradient."""
    name = row.removesuffix("_by_hand")
    casts = dataclasses.asdict(UNCAST if name == row else HAND_CASTS["torch_like"])

    def loss(params: Any, text: jax.Array, ids: jax.Array) -> jax.Array:
        keys = iter(jax.random.split(jax.random.key(ids[0, 0]), config.layers))
        masked = Masked(**casts, mask=MASKS[name](ids), keys=keys if name == "dropout" else None)
        return gpt.loss(config, params, text, masked)

    return jax.value_and_grad(autoprec.autocast("bf16")(loss) if name == row else loss)


def cost(row: str) -> dict[str, float]:
    """Returns a row's memory in MiB and its traffic in GiB.

    The `no_cudnn` rows are the small GPT under autocast and with torch-style casts.
    """
    if row.startswith("no_cudnn"):
        model = MODELS["gpt"]
        config = model.configs["full"]
        fn = rows.step(model, "autoprec" if row == "no_cudnn" else "torch_like", config)
        with mock.patch.object(_jax, "cudnn_here", _jax.Cudnn):
            found = h100.compile_cost(fn, *model.shapes(config))
    else:
        ids = jax.ShapeDtypeStruct((CONFIG.batch, CONFIG.context), jnp.int32)
        found = h100.compile_cost(step(row, CONFIG), *gpt.GPT2.shapes(CONFIG), ids)
    called = [x.instruction.attributes for x in hlo.kernels(found.hlo)]
    bare = sum("$fmhaSoftmax" in x for x in called)  # With an array, its name says "Bias".
    if bare != 2 * CONFIG.layers * (row in ("causal", "padded", "packed")):
        raise RuntimeError(f"The counted branches of {row} call cuDNN {bare} times with no array.")
    print(f"batches: {row}, {found.memory_mib:.0f} MiB, {found.traffic_gib:.2f} GiB", flush=True)
    return {"memory": found.memory_mib, "traffic": found.traffic_gib}


def of_results(results: Mapping[str, Mapping[str, float]]) -> Iterator[targets.Target]:
    """Yields the targets, if the rows were measured."""
    for figure, limit in targets.CAUSAL.items() if results else ():
        yield targets.Target(f"batches: causal, {figure}", results["causal"][figure], limit)
    for (row, baseline), limits in targets.BATCHES.items() if results else ():
        for figure, limit in limits.items():
            ratio = results[row][figure] / results[baseline][figure]
            yield targets.Target(f"batches: {row} / {baseline}, {figure}", ratio, limit)
