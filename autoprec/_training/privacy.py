"""Accumulation for DP-SGD, which takes one gradient for each example.

A window must equal one step on the joined batch: each example clipped, and noise added once. So
each micro-batch is clipped as it comes. At the end the optimizer gets the mean of the clipped
gradients, repeated for each example, which its own clipping leaves alone.
"""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from autoprec._jax import is_tracer
from autoprec._training.window import Window


def clip_norm(update: Callable[..., Any]) -> Any:
    """Returns the norm to which an optimizer first clips each example, or None if it does not.

    Optax keeps it nowhere but in the function's closure. `Window.add` refuses per-example
    gradients for any optimizer that is not recognised here.
    """
    if not inspect.isfunction(update) or not update.__module__.startswith("optax."):
        return None
    maker, held = update.__qualname__.partition(".")[0], inspect.getclosurevars(update).nonlocals
    match maker, held:
        case "differentially_private_aggregate", {"l2_norm_clip": norm}:
            return norm
        case "chain", {"update_fns": [first, *_]}:
            return clip_norm(first)
        case ("with_extra_args_support", {"tx": tx}) | (
            "named_chain",
            {"transforms": [[_, tx], *_]},
        ):
            return clip_norm(tx.update)
    return None


class Examples:
    """One micro-batch of per-example gradients, in a window of `accumulate` of them."""

    def __init__(self, grads: optax.Updates, norm: Any, accumulate: int) -> None:
        self._grads, self._norm, self._accumulate = grads, norm, accumulate

    def add_to(self, window: Window, value: Any, weight: Any) -> Window:
        """Returns `window` with the clipped examples in it. Its weight is their count."""
        if weight is not None:
            raise ValueError(
                "update got weight=, but DP-SGD's noise is made for examples that count once "
                "each. Leave it out, and give padding a gradient of zero."
            )
        total, _ = optax.per_example_global_norm_clip(self._grads, self._norm)
        even = window.weight == window.seen * self._rows
        if not is_tracer(even) and not even and jnp.isfinite(window.weight):
            raise ValueError(
                f"This micro-batch has {self._rows} examples, unlike the others in its window, "
                "so DP-SGD would add the wrong amount of noise. Pad each to one size, with "
                "gradients of zero."
            )
        mean = jax.tree.map(lambda g: g / self._rows, total)
        everything = jax.tree.map(lambda _: True, mean)
        return window.add(
            mean, value, jnp.where(even, jnp.float32(self._rows), jnp.nan), everything
        )

    def repeat(self, mean: optax.Updates) -> optax.Updates:
        """Returns per-example gradients for the whole window that all equal `mean`."""
        rows = self._rows * self._accumulate
        return jax.tree.map(lambda g: jnp.broadcast_to(g, (rows, *g.shape)), mean)

    @property
    def _rows(self) -> int:
        return len(jax.tree.leaves(self._grads)[0])
