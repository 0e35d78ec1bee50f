"""Loss scales: the settings, the ways to spell them, and the schedule that they describe."""

import dataclasses
import math
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import jmp
import numpy as np
from absl import flags

from autoprec._policy.dtypes import squash, suggest
from autoprec._training.arrays import check_count
from autoprec._training.replicas import shared

# XLA divides by multiplying with the reciprocal, and flushes it to zero if it is subnormal.
_SMALLEST, _LARGEST = 2.0**-64, 2.0**64

_FIXED = -1  # The growth streak of a scale that is not dynamic. Checkpoints store it.


@dataclasses.dataclass(frozen=True)
class StaticLossScale:
    """A loss scale that never changes. Steps that overflow are still skipped.

    Attributes:
        scale: What the loss is multiplied by. A power of two adds no rounding error.

    >>> import autoprec, optax
    >>> tx = autoprec.optimizer(optax.sgd(0.1), "fp16", loss_scale=autoprec.StaticLossScale(128))
    >>> float(autoprec.stats(tx.init(0.0)).loss_scale)
    128.0
    """

    scale: float

    def __post_init__(self) -> None:
        vars(self).update(scale=_scale("scale", self.scale))


@dataclasses.dataclass(frozen=True, init=False)
class DynamicLossScale:
    """A loss scale that backs off on overflow and grows again, on torch's schedule.

    These are settings only. The current scale lives in the optimizer's state.

    Attributes:
        initial_scale: The first scale. The default is the largest power of two in float16.
        growth_interval: How many finite steps in a row make the scale grow.
        growth_factor: What the scale is then multiplied by.
        backoff_factor: What the scale is multiplied by after an overflow.
        min_scale: The floor, which may be below 1. By default 1, or `initial_scale` if lower.
        max_scale: The ceiling. By default 2**24, or `initial_scale` if higher.

    >>> import autoprec
    >>> autoprec.DynamicLossScale(2.0**10, growth_interval=500, min_scale=0.25)
    DynamicLossScale(initial_scale=1024.0, growth_interval=500, growth_factor=2.0,
                     backoff_factor=0.5, min_scale=0.25, max_scale=16777216.0)
    """

    initial_scale: float
    growth_interval: int
    growth_factor: float
    backoff_factor: float
    min_scale: float
    max_scale: float

    def __init__(
        self,
        initial_scale: float = 2.0**15,
        *,
        growth_interval: int = 2000,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        min_scale: float | None = None,
        max_scale: float | None = None,
    ) -> None:
        initial = _scale("initial_scale", initial_scale)
        floor = min(initial, 1.0) if min_scale is None else _scale("min_scale", min_scale)
        ceiling = max(initial, 2.0**24) if max_scale is None else _scale("max_scale", max_scale)
        if not floor <= initial <= ceiling:
            raise ValueError(
                f"initial_scale={initial} is not between min_scale={floor} and "
                f"max_scale={ceiling}. Move it, or widen the bounds."
            )
        check_count("growth_interval", growth_interval, "Pass a number of steps, such as 2000.")
        if not 1 < _number("growth_factor", growth_factor) < math.inf:
            raise ValueError(
                f"growth_factor={growth_factor} cannot raise the loss scale. "
                "Pass a finite value above 1, or use StaticLossScale for a fixed scale."
            )
        if not 0 < _number("backoff_factor", backoff_factor) < 1:
            raise ValueError(
                f"backoff_factor={backoff_factor} cannot lower the loss scale. "
                "Pass a value between 0 and 1, such as 0.5."
            )
        vars(self).update(
            initial_scale=initial,
            growth_interval=int(growth_interval),
            growth_factor=float(growth_factor),
            backoff_factor=float(backoff_factor),
            min_scale=floor,
            max_scale=ceiling,
        )


LossScale: TypeAlias = DynamicLossScale | StaticLossScale
LossScaleLike: TypeAlias = "LossScale | jmp.LossScale | float | str | flags.FlagHolder[Any]"


def is_auto(value: Any) -> bool:
    """Returns whether `value` leaves the choice of a loss scale to the policy."""
    return value is None or (isinstance(value, str) and squash(value) == "auto")


def get_loss_scale(value: LossScaleLike) -> LossScale:
    """Returns the loss scale that `value` spells: ours, jmp's, a number, "dynamic" or "off"."""
    if isinstance(value, (DynamicLossScale, StaticLossScale)):
        return value
    if isinstance(value, jmp.NoOpLossScale):
        return StaticLossScale(1)
    if isinstance(value, jmp.StaticLossScale):
        return StaticLossScale(shared(value.loss_scale))
    if isinstance(value, jmp.DynamicLossScale):
        initial = _scale("loss_scale", shared(value.loss_scale))
        return DynamicLossScale(
            initial,
            growth_interval=value.period,
            growth_factor=value.factor,
            backoff_factor=1 / value.factor,
            min_scale=min(initial, _scale("min_loss_scale", value.min_loss_scale)),
        )
    if isinstance(value, str):
        names: dict[str, LossScale] = {"dynamic": DynamicLossScale(), "off": StaticLossScale(1)}
        if squash(value) in names:
            return names[squash(value)]
        try:
            value = float(value)
        except ValueError:
            raise ValueError(
                f"{value!r} is not a loss scale.{suggest(squash(str(value)), names)} Use 'auto' to "
                "let the policy decide, 'dynamic', 'off', a number, or a DynamicLossScale."
            ) from None
    if _is_number(value):
        return StaticLossScale(_scale("loss_scale", value))
    raise TypeError(
        f"loss_scale={value!r} is not a loss scale. "
        "Pass DynamicLossScale(), a number for a fixed scale, or None to let the policy decide."
    )


def reached(old: Any) -> tuple[jax.Array, jax.Array]:
    """Returns the scale and the streak of another library's run: jmp's scale, or a number."""
    if isinstance(old, jmp.DynamicLossScale):
        scale, streak = old.loss_scale, old.counter
    elif isinstance(old, jmp.NoOpLossScale):
        scale, streak = 1, _FIXED
    else:
        scale, streak = old.loss_scale if isinstance(old, jmp.StaticLossScale) else old, 0
    return jnp.float32(_scale("loss_scale", shared(scale))), jnp.int32(np.min(streak))


def starting_point(settings: LossScale) -> tuple[jax.Array, jax.Array]:
    """Returns the scale and the streak that a run starts with."""
    if isinstance(settings, StaticLossScale):
        return jnp.float32(settings.scale), jnp.int32(_FIXED)
    return jnp.float32(settings.initial_scale), jnp.int32(0)


def is_dynamic(streak: jax.Array) -> jax.Array:
    """Returns whether a stored growth streak belongs to a dynamic scale."""
    return streak != _FIXED


def adjust(
    settings: LossScale, scale: jax.Array, streak: jax.Array, finite: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the next scale, and the next count of finite steps since it last changed."""
    if isinstance(settings, StaticLossScale):
        return jnp.full_like(scale, settings.scale), jnp.full_like(streak, _FIXED)
    # A bf16 run that is resumed in fp16 would otherwise crawl up from a scale of 1.
    scale = jnp.where(is_dynamic(streak), scale, settings.initial_scale)
    grow = streak + 1 >= settings.growth_interval
    grown = jnp.where(grow, scale * settings.growth_factor, scale)
    scale = jnp.where(finite, grown, scale * settings.backoff_factor)
    streak = jnp.where(finite & ~grow, streak + 1, 0)
    return jnp.clip(scale, settings.min_scale, settings.max_scale), streak


def _is_number(value: Any) -> bool:
    if isinstance(value, (np.ndarray, np.generic, jax.Array)):
        real = jnp.issubdtype(value.dtype, jnp.floating) or jnp.issubdtype(value.dtype, jnp.integer)
        return real and value.ndim == 0
    return isinstance(value, (int, float)) and not isinstance(value, bool)


def _number(name: str, value: Any) -> float:
    if not _is_number(value):
        raise TypeError(f"{name}={value!r} is not a number. Pass a float.")
    return float(value)


def _scale(name: str, value: Any) -> float:
    if not _SMALLEST <= _number(name, value) <= _LARGEST:
        raise ValueError(
            f"{name}={value} cannot be a loss scale, since gradients are divided by it. "
            "Pass a positive number from 2**-64 to 2**64, such as 2.0**15."
        )
    return float(value)
