"""A Llama's frozen weights, as they were published or quantised, apart from its LoRA adapters."""

from collections.abc import Callable
from typing import Any

import jax
import llama_model
import numpy as np
from flax import nnx

import autoprec


class Base:
    """Runs functions of a model on its adapters and its frozen weights.

    `bits` is what `autoprec.for_inference` takes as `weights`. None leaves them as they are.
    """

    def __init__(self, model: llama_model.Llama, policy: autoprec.Policy, bits: str | None) -> None:
        self._graphdef, _, frozen = nnx.split(model, nnx.LoRAParam, ...)
        self._policy, self._bits = policy, bits
        self.shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), frozen)

    def split(self, model: llama_model.Llama) -> tuple[nnx.State, Any]:
        """Returns the adapters and the frozen weights, which are quantised one at a time."""
        _, adapters, frozen = nnx.split(model, nnx.LoRAParam, ...)
        if self._bits is None:
            return adapters, frozen
        prepare = self._prepare(llama_model.Llama.__call__)
        return adapters, prepare(frozen, adapters, np.zeros((1, 2), np.int32))[1]

    def running(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """Turns `fn(model, *args)` into `run(adapters, weights, *args)`, under the policy."""

        def run(adapters: nnx.State, weights: Any, *args: Any) -> Any:
            if self._bits is None:
                return autoprec.autocast(self._policy)(self._merged(fn))(weights, adapters, *args)
            serve, _ = self._prepare(fn)(self.shapes, adapters, *args)
            return serve(weights, adapters, *args)

        return run

    def _prepare(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        return autoprec.for_inference(self._merged(fn), self._policy, self._bits)

    def _merged(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        return lambda frozen, adapters, *args: fn(
            nnx.merge(self._graphdef, adapters, frozen), *args
        )
