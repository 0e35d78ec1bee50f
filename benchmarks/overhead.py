"""Measures what autocast costs in Python: tracing a gradient, and calling a compiled step."""

import contextlib
import gc
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

import autoprec
from benchmarks import rows
from benchmarks.models import Model


def trace_seconds(model: Model, cases: Sequence[tuple[str, Any]], rounds: int = 5) -> list[float]:
    """Returns the least CPU time taken to trace each (row, config), with JAX's caches empty.

    The cases take turns, so that a busy spell on the machine slows them all.
    """
    shapes = {config: model.shapes(config) for config in {config for _, config in cases}}

    def once(row: str, config: Any) -> float:
        jax.clear_caches()
        gc.collect()
        start = time.process_time()
        jax.jit(rows.step(model, row, config)).trace(*shapes[config])
        return time.process_time() - start

    times = [[once(*case) for case in cases] for _ in range(rounds)]
    return [min(column) for column in zip(*times, strict=True)]


def recurrence_seconds(*, autocast: bool, steps: int = 64, rounds: int = 2) -> float:
    """Returns the least time to trace and compile an unrolled recurrence with a read-out a step."""

    def total(b: jax.Array, u: jax.Array, v: jax.Array) -> jax.Array:
        h, total = jnp.zeros(u.shape[1:]), jnp.zeros(())
        for i in range(steps):
            h = h * jax.nn.sigmoid(b) + u[i]
            total += (h @ v).sum()
        return total

    def once() -> float:
        jax.clear_caches()
        shapes = [jax.ShapeDtypeStruct(s, jnp.float32) for s in ((64,), (steps, 32, 64), (64, 64))]
        loss = autoprec.autocast("bf16")(total) if autocast else total
        start = time.process_time()
        jax.jit(jax.grad(loss, (0, 1, 2))).lower(*shapes).compile()
        return time.process_time() - start

    return min(once() for _ in range(rounds))


def call_milliseconds(*, autocast: bool, arrays: int = 100, calls: int = 200) -> float:
    """Returns the least time of a call to a compiled step, inside a `with` block or not."""

    def loss(params: list[jax.Array], x: jax.Array) -> jax.Array:
        for w in params:
            x = jnp.tanh(x @ w)
        return x.sum()

    @jax.jit
    def step(params: list[jax.Array], x: jax.Array) -> list[jax.Array]:
        return jax.tree.map(lambda w, g: w - 0.01 * g, params, jax.grad(loss)(params, x))

    params, x, times = [jnp.eye(4) for _ in range(arrays)], jnp.ones((4, 4)), []
    with autoprec.autocast("bf16") if autocast else contextlib.nullcontext():
        for _ in range(calls):
            start = time.perf_counter()
            params = jax.block_until_ready(step(params, x))
            times.append(time.perf_counter() - start)
    return 1e3 * min(times)
