"""Times real gradient steps on this machine's default device."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax

from benchmarks import rows
from benchmarks.models import Model

WARM_UP, STEPS = 3, 20


def milliseconds(step: Callable[[], object]) -> float:
    """Returns the median time of `step`, which must wait for its device, once it is warm."""
    times = []
    for _ in range(WARM_UP + STEPS):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[WARM_UP:])


def inputs(model: Model, config: Any) -> tuple[Any, Any]:
    """Returns the parameters and the batch on which every version is timed."""
    return jax.jit(functools.partial(model.init, config))(jax.random.key(0))


def jax_milliseconds(model: Model, row: str, config: Any, params: Any, batch: Any) -> float:
    step = jax.jit(rows.step(model, row, config))
    return milliseconds(lambda: jax.block_until_ready(step(params, batch)))
