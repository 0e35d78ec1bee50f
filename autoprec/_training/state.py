"""The optimizer's state, and the two functions with which users read it."""

from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from autoprec._jax import is_tracer
from autoprec._training import progress as counters
from autoprec._training import stuck
from autoprec._training.arrays import as_written, find_nodes
from autoprec._training.loss_scale import is_dynamic
from autoprec._training.storage import Remainders
from autoprec._training.window import SealedWindow, Window

T = TypeVar("T")

ADOPT = "To continue from a plain Optax state, use autoprec.adopt(tx, opt_state, params)."


class Progress:
    """The name under which versions 0.1 and 0.2 pickled either kind of progress."""

    def __new__(cls, *fields: Any) -> Any:
        scale, streak = jax.tree.leaves(fields)[:2]
        unscaled = np.all(scale == 1) and not np.any(is_dynamic(streak))
        return (counters.UnscaledProgress if unscaled else counters.Progress)(*fields)


class OptimizerState(NamedTuple):
    """The state of `autoprec.optimizer`: a plain pytree of arrays. `inner` is Optax's own."""

    progress: counters.Progress
    inner: optax.OptState
    remainders: Remainders
    window: Window | SealedWindow | None


class Stats(NamedTuple):
    """What `stats` returns."""

    loss_scale: jax.Array
    applied: jax.Array
    skipped: jax.Array
    skipped_in_a_row: jax.Array
    stuck: jax.Array

    def __repr__(self) -> str:
        scale, applied, skipped, in_a_row, is_stuck = map(_shown, self)
        text = f"loss scale {scale}, {applied} applied, {skipped} skipped"
        text += f" ({in_a_row} in a row)" * (in_a_row != "0")
        return text + {"0": "", "1": ", stuck"}.get(is_stuck, f", stuck: {is_stuck}")


def _shown(value: Any) -> str:
    """Under `pmap` each device has a copy, and copies that agree show as one number."""
    if is_tracer(value) or np.asarray(value).dtype == object:
        return str(value)
    texts = [f"{x:.10g}" for x in np.ravel(value).astype(float)]
    return texts[0] if len(set(texts)) == 1 else f"[{', '.join(texts)}]"


def stats(opt_state: Any) -> Stats:
    """Returns the loss scale, and how many steps were applied and skipped.

    Works inside jit too. Outside, it waits for the state to be computed, and warns if the run
    is stuck.

    Args:
        opt_state: The state of `autoprec.optimizer`, or a pytree that holds one, such as the
            state of an `optax.chain`, a Flax `TrainState` or an `nnx.Optimizer`.

    Returns:
        A named tuple of scalars: the float32 `loss_scale`; the int32 counts `applied`, `skipped`
        and `skipped_in_a_row`, in which a window of accumulation is one step; and `stuck`, which
        is true after ten skips in a row at a scale that cannot go lower. It prints as one line.

    >>> import autoprec, jax.numpy as jnp, optax
    >>> tx = autoprec.optimizer(optax.sgd(0.1), "fp16")
    >>> _, opt_state = tx.update(jnp.inf, tx.init(1.0))
    >>> print(autoprec.stats(opt_state))
    loss scale 16384, 0 applied, 1 skipped (1 in a row)
    """
    progress = find_progress(opt_state)
    stuck.warn(progress, depth=3)
    return Stats(
        progress.loss_scale,
        progress.applied,
        progress.skipped,
        progress.skipped_in_a_row,
        stuck.is_stuck(progress),
    )


def unless_skipped(opt_state: Any, new: T, old: T) -> T:
    """Returns `new`, or `old` if the update that made `opt_state` was skipped.

    Use it on model state, such as BatchNorm's averages, which an overflow would poison for good.
    With accumulation it returns `old` from the micro-batch that overflows to the window's end.

    Args:
        opt_state: The state that `update` has just returned, or a pytree that holds it.
        new: Any pytree of arrays.
        old: A pytree with the same structure and shapes.

    >>> import autoprec, jax.numpy as jnp, optax
    >>> tx = autoprec.optimizer(optax.sgd(0.1), "bf16")
    >>> _, opt_state = tx.update(jnp.nan, tx.init(1.0))
    >>> print(autoprec.unless_skipped(opt_state, {"mean": jnp.nan}, {"mean": 5.0})["mean"])
    5.0
    """
    healthy = find_progress(opt_state).healthy
    after: Any = jax.tree.structure(new)
    before: Any = jax.tree.structure(old)
    if after != before:
        raise ValueError(
            f"unless_skipped got trees of different structures: {after} and {before}. "
            "Pass one model state from after the step, and from before."
        )

    def pick(new: Any, old: Any) -> jax.Array:
        if jnp.shape(new) != jnp.shape(old):
            raise ValueError(
                f"unless_skipped got arrays of the shapes {jnp.shape(new)} and {jnp.shape(old)}. "
                "If microbatches= stacked the new state, average it over its first axis."
            )
        # Outside pmap, the state and the trees all have a leading axis of devices.
        trailing = range(healthy.ndim, jnp.ndim(new))
        return jnp.where(jnp.expand_dims(healthy, tuple(trailing)), new, old)

    with as_written():
        return jax.tree.map(pick, new, old)


def find_progress(tree: Any) -> counters.Progress:
    """Returns the progress of the one `autoprec.optimizer` whose state is in `tree`."""
    found = find_nodes(tree, counters.Progress)
    if not found:
        raise TypeError(
            f"opt_state is a {type(tree).__name__} that holds no state of autoprec.optimizer. "
            "Wrap your optimizer, tx = autoprec.optimizer(tx, policy), and pass what tx.init "
            f"returns; restore a checkpoint with that as its target. {ADOPT}"
        )
    if len(found) > 1:
        raise ValueError(
            f"opt_state holds {len(found)} states of autoprec.optimizer, each with its own loss "
            "scale. Pass just one, or put a single autoprec.optimizer around the whole optimizer."
        )
    # NNX boxes each array in a Variable.
    return found[0]._make(jnp.asarray(leaf) for leaf in jax.tree.leaves(found[0]))
