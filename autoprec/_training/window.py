"""Accumulation: the weighted float32 sum of the micro-batches that make up one step."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from autoprec._jax import is_tracer
from autoprec._policy.dtypes import F32
from autoprec._training.arrays import widen


class Window(NamedTuple):
    """Weighted sums over the micro-batches seen so far."""

    seen: jax.Array
    weight: jax.Array
    value: jax.Array  # Of the loss, for optimizers that take `value=`.
    grads: optax.Updates

    @classmethod
    def empty(cls, like: optax.Params) -> "Window":
        """Returns a window with no micro-batches, for gradients shaped and sharded as `like`."""
        grads = jax.tree.map(jnp.zeros_like, widen(like))
        return cls(jnp.zeros((), jnp.int32), jnp.zeros((), F32), jnp.zeros((), F32), grads)

    def add(self, grads: optax.Updates, value: Any, weight: jax.Array) -> "Window":
        """Returns the window with one more micro-batch."""
        return Window(
            self.seen + 1,
            self.weight + weight,
            self.value + weigh(jnp.asarray(value, F32), weight),
            jax.tree.map(lambda total, g: total + weigh(g, weight), self.grads, widen(grads)),
        )

    def mean(self) -> tuple[jax.Array, optax.Updates]:
        """Returns the weighted means of the values and of the gradients."""
        return jax.tree.map(lambda total: total / self.weight, (self.value, self.grads))


def weigh(x: jax.Array, weight: jax.Array) -> jax.Array:
    """Returns `x * weight`. A micro-batch of padding has a NaN mean, and must count as nothing."""
    return jnp.where(weight == 0, 0, x * weight)


def check_weight(weight: Any, name: str) -> jax.Array:
    """Returns a micro-batch's weight in float32. A traced one that is negative becomes NaN."""
    fix = "Give one number for the micro-batch, such as its count of tokens."
    if jnp.shape(weight) != ():
        raise ValueError(f"{name} has the shape {jnp.shape(weight)}, so it is no scalar. {fix}")
    if not is_tracer(weight) and not 0 <= float(weight) < np.inf:
        raise ValueError(f"{name} is {weight}, but must be finite and not negative. {fix}")
    weight = jnp.asarray(weight, F32)
    return jnp.where(weight < 0, jnp.nan, weight)
