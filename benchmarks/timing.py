"""Times real gradient steps on this machine's default device."""

import functools
import importlib.util
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax

from benchmarks import rows
from benchmarks.models import MODELS, Model

Step = Callable[[], object]  # Waits for its device.

TORCH_ROWS = {  # row: (whether attention is fused, whether the model is compiled)
    "torch_eager": (False, False),
    "torch_sdpa": (True, False),
    "torch_sdpa_compiled": (True, True),
}


def milliseconds(steps: Mapping[str, Step], rounds: int = 10) -> dict[str, float]:
    """Returns each step's median time, once it is warm.

    The steps take turns, so that a busy spell on the machine slows them all. Each turn starts with
    an untimed call, while the threads of the one before go to sleep.
    """

    def turn(step: Step) -> float:
        step()
        start = time.perf_counter()
        step()
        return time.perf_counter() - start

    times = [[turn(step) for step in steps.values()] for _ in range(1 + rounds)][1:]
    columns = zip(*times, strict=True)
    return {
        row: 1e3 * statistics.median(column) for row, column in zip(steps, columns, strict=True)
    }


def inputs(model: Model, config: Any) -> tuple[Any, Any]:
    """Returns the parameters and the batch on which every version is timed."""
    return jax.jit(functools.partial(model.init, config))(jax.random.key(0))


def waiting(fn: Callable[..., Any], *args: Any) -> Step:
    """Returns a step that runs `fn` under jit."""
    compiled = jax.jit(fn)
    return lambda: jax.block_until_ready(compiled(*args))


def gradient_steps(name: str, config: Any, chosen: Iterable[str]) -> dict[str, Step]:
    """Returns the chosen rows of a model, torch's included, on the same parameters and batch."""
    model, on_gpu, steps = MODELS[name], jax.default_backend() == "gpu", {}
    args = inputs(model, config)
    for row in chosen:
        if row not in TORCH_ROWS:
            steps[row] = waiting(rows.step(model, row, config, cudnn=on_gpu), *args)
        elif problem := _why_not_torch(on_gpu):
            print(f"{row} is not timed: {problem}.", file=sys.stderr)
        else:
            from benchmarks import torch_models

            fused, compiled = TORCH_ROWS[row]
            device = "cuda" if on_gpu else "cpu"
            steps[row] = torch_models.step(
                name, config, *args, device=device, fused=fused, compiled=compiled
            )
    return steps


def _why_not_torch(on_gpu: bool) -> str:
    if importlib.util.find_spec("torch") is None:
        return "torch is not installed"
    import torch

    return "torch cannot see the GPU" if on_gpu and not torch.cuda.is_available() else ""
