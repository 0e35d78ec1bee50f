"""Makes a run that skips every step look as broken as it is."""

import warnings
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from autoprec._jax import is_tracer
from autoprec._training.progress import Progress

STUCK_AFTER = 10  # A bad batch or two may overflow at any scale. This many in a row is no accident.
_GIVE_UP_AFTER = 100

_shown = weakref.WeakValueDictionary[int, Any]()  # The traced counters that a loss has shown.


def is_stuck(progress: Progress) -> jax.Array:
    return progress.skipped_at_floor >= STUCK_AFTER


def shown_in_loss(loss: jax.Array, progress: Progress, *, alone: bool) -> jax.Array:
    """Returns the loss, or NaN while the run is stuck. Unless it is `alone`, it may go unread."""
    if alone and is_tracer(skips := progress.skipped_at_floor):
        _shown[id(skips)] = skips
    return jnp.where(is_stuck(progress), jnp.nan, loss)


def has_loss(progress: Progress, value: Any) -> Any:
    """Returns whether the loss that an optimizer was given is the true one, and not that NaN."""
    return value is None or ~(is_stuck(progress) & jnp.isnan(value).any())


def shown_in_updates(updates: optax.Updates, progress: Progress) -> optax.Updates:
    """Returns the updates, or in the end NaN as plain Optax does, if nothing else would tell."""
    if not is_tracer(skips := progress.skipped_at_floor) or id(skips) in _shown:
        return updates
    return jax.tree.map(lambda x: jnp.where(skips >= _GIVE_UP_AFTER, jnp.nan, x), updates)


def warn(progress: Progress, depth: int) -> None:
    """Warns if steps keep being skipped at the scale's floor. Does nothing while tracing.

    A host callback could warn from inside jit, but would slow every step's dispatch, and keep
    the step out of the compilation cache and of `jax.export`.
    """
    arrays = progress.skipped_at_floor, progress.loss_scale
    if any(map(is_tracer, arrays)):
        return
    skips, scale = (np.asarray(x.addressable_data(0)) for x in arrays)
    if skips.max() >= STUCK_AFTER:
        warnings.warn(
            f"Training is stuck: at least {STUCK_AFTER} steps in a row had non-finite gradients "
            f"at a loss scale of {scale.min():g}, which is as low as it may go. Check the batch "
            "and the weights for NaN, and run autoprec.audit(loss_fn, policy) to find the first op "
            "that overflows. Then try bf16, a float32 rule for that module, a lower learning rate, "
            "or DynamicLossScale(min_scale=2**-10).",
            RuntimeWarning,
            stacklevel=depth,
        )
