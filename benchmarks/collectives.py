"""Counts the bytes that a gradient step sends between eight H100s, from XLA's compiler.

The model is two MLP blocks and a head with its loss. Attention adds nothing to send, since its
batch and heads are kept apart.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import P

import autoprec
from benchmarks import h100, hlo, targets
from benchmarks.models.base import BF16, F32, UNCAST

BATCH, CONTEXT, WIDTH, VOCAB, LAYERS = 32, 1024, 1024, 32768, 2
KINDS = ("all-gather", "reduce-scatter", "all-reduce", "all-to-all", "collective-permute")
# layout: how the batch, a block's two weights and the head are split over the axis "x"
LAYOUTS = {
    "data parallel": (P("x"), P(), P(), P()),
    "FSDP, jit": (P("x"), P("x"), P("x"), P("x")),
    "FSDP, shard_map": (P("x"), P("x"), P("x"), P("x")),
    "tensor parallel": (P(), P(None, "x"), P("x"), P(None, "x")),
}
# row: (whether the casts are placed by hand, the dtype in which weight gradients are summed)
ROWS = {
    "by hand, float32 sums": (True, F32),
    "autoprec": (False, F32),
    "by hand, bf16 sums": (True, BF16),
    "autoprec, bf16 sums": (False, BF16),
}


def loss(params: Any, x: jax.Array, labels: jax.Array, dense: Callable[..., Any]) -> jax.Array:
    for up, down in params["blocks"]:
        x = x + dense(jax.nn.gelu(dense(x, up)), down)
    return UNCAST.cross_entropy(dense(x, params["head"]).astype(F32), labels)


def gather(w: jax.Array, manual: bool) -> jax.Array:
    return jax.lax.all_gather(w, "x", tiled=True) if manual else w


def dense_by_hand(
    gathered: Callable[[jax.Array], jax.Array], manual: bool, reduce_dtype: Any
) -> Callable[[jax.Array, jax.Array], jax.Array]:
    """Returns a layer that gathers its weight once in bf16, and sums gradients as asked."""

    def forward(x: jax.Array, w: jax.Array) -> tuple[jax.Array, Any]:
        w = gathered(w.astype(BF16))
        return x @ w, (x, w)

    def backward(saved: Any, g: jax.Array) -> tuple[jax.Array, jax.Array]:
        x, w = saved
        dw = jnp.einsum("btk,btn->kn", x, g, preferred_element_type=reduce_dtype)
        dw = jax.lax.psum_scatter(dw, "x", tiled=True) if manual else dw
        return g @ w.T, dw.astype(F32)

    dense = jax.custom_vjp(lambda x, w: forward(x, w)[0])
    dense.defvjp(forward, backward)
    return lambda x, w: dense(x.astype(BF16), w)


def compile_text(layout: str, row: str) -> str:
    """Returns the HLO of one gradient step, whose gradients are split as its weights are."""
    (rows, up, down, head), (by_hand, reduce_dtype) = LAYOUTS[layout], ROWS[row]
    mesh, manual = jax.sharding.Mesh(np.array(h100.devices()), "x"), layout.endswith("shard_map")

    def constrained(dense: Callable[..., Any]) -> Callable[..., Any]:
        # As in any FSDP model, this stops the compiler from moving activations instead of weights.
        if layout != "FSDP, jit":
            return dense
        pin = functools.partial(
            jax.lax.with_sharding_constraint, shardings=jax.NamedSharding(mesh, rows)
        )
        return lambda x, w: pin(dense(pin(x), w))

    def gathered(w: jax.Array) -> jax.Array:
        if layout == "FSDP, jit":  # Or the compiler would gather it again in the backward pass.
            whole = jax.lax.with_sharding_constraint(w, jax.NamedSharding(mesh, P()))
            return jax.lax.optimization_barrier(whole)
        return gather(w, manual)

    if by_hand:
        dense = dense_by_hand(gathered, manual, reduce_dtype)
        fn = functools.partial(loss, dense=constrained(dense))
    else:
        fn = functools.partial(loss, dense=constrained(lambda x, w: x @ gather(w, manual)))
        fn = autoprec.autocast(autoprec.get_policy("bf16", reduce_dtype=reduce_dtype))(fn)

    def shaped(spec: P, *shape: int, dtype: Any = F32) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, spec))

    block = shaped(up, WIDTH, 4 * WIDTH), shaped(down, 4 * WIDTH, WIDTH)
    params = {"blocks": [block] * LAYERS, "head": shaped(head, WIDTH, VOCAB)}
    args = (
        params,
        shaped(rows, BATCH, CONTEXT, WIDTH),
        shaped(rows, BATCH, CONTEXT, dtype=jnp.int32),
    )
    step = fn
    if manual:
        specs = jax.tree.map(lambda x: x.sharding.spec, args)
        step = jax.shard_map(
            lambda *xs: jax.lax.pmean(fn(*xs), "x"), mesh=mesh, in_specs=specs, out_specs=P()
        )
    results = None, jax.tree.map(lambda x: x.sharding, params)
    return h100.compiled(jax.value_and_grad(step), *args, out_shardings=results).as_text()


def mebibytes(layout: str, row: str) -> dict[str, float]:
    """Returns the size of the arrays that go through each kind of collective."""
    found = hlo.collective_bytes(compile_text(layout, row))
    return {kind: found[kind] / 2**20 for kind in KINDS}


def sent(figures: Mapping[str, float]) -> float:
    """Returns what a ring sends for them: an all-reduce is a reduce-scatter and an all-gather."""
    return sum(figures.values()) + figures["all-reduce"]


def of_results(results: Mapping[tuple[str, str], Mapping[str, float]]) -> Iterator[targets.Target]:
    """Yields a target for each of autoprec's rows that was measured beside the hand casts."""
    by_hand = {dtype: row for row, (hand, dtype) in ROWS.items() if hand}
    for (layout, row), figures in results.items():
        baseline = by_hand[ROWS[row][1]]
        if row != baseline and (layout, baseline) in results:
            # Scalars are sent too, so sizes are compared to the nearest MiB.
            ratio = round(sent(figures)) / round(sent(results[layout, baseline]))
            yield targets.Target(f"{layout}: {row} / {baseline}, bytes sent", ratio, 1.0)
