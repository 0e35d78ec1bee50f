"""Measures how far a version's gradient is from the float32 one, on a scaled-down model."""

import functools
from typing import Any

import jax
import numpy as np

from benchmarks import rows
from benchmarks.models import Model

SEEDS = 3


class GradientError:
    """The relative L2 error of the whole gradient, averaged over random parameters and batches."""

    def __init__(self, model: Model, config: Any) -> None:
        self._model, self._config = model, config
        init = jax.jit(functools.partial(model.init, config))
        self._inputs = [init(jax.random.key(seed)) for seed in range(SEEDS)]
        with jax.default_matmul_precision("highest"):
            self._exact = self._gradients("float32")

    def __call__(self, row: str) -> float:
        pairs = zip(self._gradients(row), self._exact, strict=True)
        return float(
            np.mean([np.linalg.norm(got - want) / np.linalg.norm(want) for got, want in pairs])
        )

    def _gradients(self, row: str) -> list[np.ndarray]:
        # By default XLA:CPU skips roundings that a GPU makes, such as that of a matmul's result.
        step = jax.jit(
            rows.step(self._model, row, self._config, cudnn=False),
            compiler_options={"xla_allow_excess_precision": False},
        )
        leaves = (jax.tree.leaves(step(*inputs)[1]) for inputs in self._inputs)
        return [np.concatenate([np.ravel(x) for x in grads], dtype=np.float64) for grads in leaves]
