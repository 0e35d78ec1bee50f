"""Accumulation: the weighted float32 sum of the micro-batches that make up one step."""

import dataclasses
import functools
import importlib
import importlib.util
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from autoprec import _jax
from autoprec._cast.trees import widen
from autoprec._policy.dtypes import F32
from autoprec._training.arrays import find_nodes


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

    @classmethod
    def of(cls, stored: "Window | SealedWindow") -> "Window":
        """Returns the window that a state holds."""
        return cls(stored.seen, stored.weight, stored.value, stored.grads)

    def add(self, grads: optax.Updates, value: Any, weight: jax.Array, read: Any) -> "Window":
        """Returns the window with one more micro-batch, of whose gradients `read` picks some."""

        def add_one(path: Any, total: jax.Array, grad: jax.Array, is_read: bool) -> jax.Array:
            if grad.ndim > total.ndim:
                raise ValueError(
                    f"grads{jax.tree_util.keystr(path)} has the shape {grad.shape}, and its "
                    f"parameter {total.shape}. accumulate= takes per-example gradients only if "
                    "the inner optimizer is, or is a chain that starts with, optax.contrib.dpsgd "
                    "or differentially_private_aggregate."
                )
            return total + weigh(grad, weight) if is_read else total

        return Window(
            self.seen + 1,
            self.weight + weight,
            self.value + weigh(jnp.asarray(value, F32), weight),
            jax.tree.map_with_path(add_one, self.grads, grads, read),
        )

    def mean(self) -> tuple[jax.Array, optax.Updates]:
        """Returns the weighted means of the values and of the gradients."""
        return jax.tree.map(lambda total: total / self.weight, (self.value, self.grads))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SealedWindow:
    """Stores a window beside a line search, whose `value` Optax looks for in every named tuple.

    Checkpoints know the fields by name, so they cannot be renamed. Elsewhere the window stays a
    named tuple, as pickles have it.
    """

    seen: jax.Array
    weight: jax.Array
    value: jax.Array
    grads: optax.Updates


def first_window(params: optax.Params, inner: optax.OptState) -> Window | SealedWindow:
    """Returns an empty window to store beside the inner optimizer's state."""
    window = Window.empty(params)
    searches = optax.ScaleByBacktrackingLinesearchState, optax.ScaleByZoomLinesearchState
    if not find_nodes(inner, searches):
        return window
    _teach_flax()
    return SealedWindow(*window)


@functools.cache
def _teach_flax() -> None:
    """`flax.serialization` knows named tuples by itself, and any other class only once told."""
    if importlib.util.find_spec("flax"):
        flax = importlib.import_module("flax.serialization")
        flax.register_serialization_state(
            SealedWindow,
            lambda window: flax.to_state_dict(Window.of(window)),
            lambda window, saved: SealedWindow(*flax.from_state_dict(Window.of(window), saved)),
        )


def weigh(x: jax.Array, weight: jax.Array) -> jax.Array:
    """Returns `x * weight`. A micro-batch of padding has a NaN mean, and must count as nothing."""
    return jnp.where(weight == 0, 0, x * weight)


def shared_weight(weight: jax.Array, grads: optax.Updates, axes: Hashable) -> jax.Array:
    """Returns the devices' mean weight along each axis over which they share a gradient."""
    for axis in axes if isinstance(axes, tuple) else (axes,):
        mean, leaves = lax.pmean(weight, axis), jax.tree.leaves(grads)
        if axis in jax.typeof(weight).mat.varying:
            weight = weight if all(axis in jax.typeof(x).mat.varying for x in leaves) else mean
        elif not _jax.tracks_varying(axis):
            # `pmap` has no types that say so. A gradient is shared if its sum is the same on all.
            sums = jnp.array([jnp.abs(x).sum() for x in leaves])
            same = (lax.pmax(sums, axis) == lax.pmin(sums, axis)) & (sums != 0)
            weight = jnp.where(same.any() | (lax.pmax(sums, axis) == 0).all(), mean, weight)
    return weight


def check_weight(weight: Any, name: str) -> jax.Array:
    """Returns a micro-batch's weight in float32. A traced one that is negative becomes NaN."""
    fix = "Give one number for the micro-batch, such as its count of tokens."
    if jnp.shape(weight) != ():
        raise ValueError(f"{name} has the shape {jnp.shape(weight)}, so it is no scalar. {fix}")
    if not _jax.is_tracer(weight) and not 0 <= float(weight) < np.inf:
        raise ValueError(f"{name} is {weight}, but must be finite and not negative. {fix}")
    weight = jnp.asarray(weight, F32)
    return jnp.where(weight < 0, jnp.nan, weight)
