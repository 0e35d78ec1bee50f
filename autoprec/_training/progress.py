"""The loss scale and the counters in the optimizer's state."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from autoprec._training.arrays import select
from autoprec._training.loss_scale import (
    LossScale,
    StaticLossScale,
    adjust,
    is_dynamic,
    starting_point,
)


# Checkpoints store its field names, as they do those of OptimizerState and Window.
class Progress(NamedTuple):
    """The loss scale and the counters. A step is a whole window of micro-batches."""

    loss_scale: jax.Array
    growth_streak: jax.Array
    applied: jax.Array
    skipped: jax.Array
    skipped_in_a_row: jax.Array
    skipped_at_floor: jax.Array  # The latest skips in a row that could not lower the scale.
    healthy: jax.Array  # False once the step that the latest update belongs to is lost.

    @classmethod
    def start(cls, settings: LossScale) -> "Progress":
        """Returns the progress before any step. No two fields share a buffer, for donation."""
        counters = (jnp.zeros((), jnp.int32) for _ in range(4))
        kind: Any = UnscaledProgress if settings == StaticLossScale(1) else cls
        return kind(*starting_point(settings), *counters, jnp.ones((), bool))

    def continuing(self, old: "Progress") -> "Progress":
        """Returns `old`, with this run's scale unless both are dynamic."""
        dynamic = is_dynamic(self.growth_streak) & is_dynamic(old.growth_streak)
        scale, streak = select(dynamic, old[:2], self[:2])
        return type(self)(scale, streak, *old[2:])

    def after_step(self, settings: LossScale, finite: jax.Array, applied: jax.Array) -> "Progress":
        """Returns the progress after a step. One with no data is `finite` but not `applied`."""
        old = self.loss_scale, self.growth_streak
        scale, streak = select(finite & ~applied, old, adjust(settings, *old, finite))
        at_floor = ~finite & (scale >= self.loss_scale)
        return type(self)(
            scale,
            streak,
            self.applied + applied.astype(jnp.int32),
            self.skipped + (~applied).astype(jnp.int32),
            jnp.where(applied, 0, self.skipped_in_a_row + 1),
            jnp.where(at_floor, self.skipped_at_floor + 1, 0),
            applied,
        )


class UnscaledProgress(Progress):
    """That of an optimizer without a loss scale. A type, unlike a value, is known while tracing."""

    __slots__ = ()
