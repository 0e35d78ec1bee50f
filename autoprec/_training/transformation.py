"""`optimizer`: decides whether a step is taken, and keeps the books."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from autoprec._jax import is_tracer
from autoprec._policy.dtypes import F32, FP16, parse_dtype, squash, suggest
from autoprec._policy.policy import PolicyLike, get_policy, uses_fp16
from autoprec._training import checks
from autoprec._training.arrays import all_finite, as_written, check_count, select, widen
from autoprec._training.loss_scale import LossScale, LossScaleLike, get_loss_scale, is_auto
from autoprec._training.state import OptimizerState, Progress, warn_if_stuck
from autoprec._training.storage import ROUNDINGS, Storage
from autoprec._training.window import Window, check_weight


def optimizer(
    inner: optax.GradientTransformation,
    policy: PolicyLike,
    *,
    loss_scale: "LossScaleLike | None" = None,
    accumulate: int = 1,
    rounding: str = "kahan",
    state_dtype: Any = None,
    axis_name: Hashable | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Returns `inner` with loss scaling, skipping, accumulation and 16-bit weights taken care of.

    `update` takes unscaled gradients, as `autoprec.value_and_grad` returns them. If any is not
    finite, the updates are zero and `inner`'s state stays as it was. `inner` always computes in
    float32. Updates for 16-bit parameters are float32 too: apply them with `optax.apply_updates`.

    `update` also takes `weight=`, the micro-batch's share of its window, such as a token count.
    Other keyword arguments go on to `inner`.

    Args:
        inner: Any Optax optimizer. Put clipping and weight decay inside it.
        policy: The policy that the model runs under. It chooses the default loss scale.
        loss_scale: A `DynamicLossScale`, a `StaticLossScale`, one of jmp's, a number, "dynamic"
            or "off". None or "auto" is dynamic if fp16 appears anywhere in `policy`, else 1.
        accumulate: How many calls of `update` make one step of `inner`, on their weighted mean.
            The other calls return zeros.
        rounding: How 16-bit parameters take a step. "kahan" keeps what rounding drops in two
            more bytes per parameter. "stochastic" is right on average, and needs no memory.
            "nearest" loses every step that is smaller than half the gap between two values.
        state_dtype: bfloat16 stores `inner`'s moments in half the memory, rounded stochastically.
        axis_name: The mapped axis, or a tuple of them, whose devices all skip if one overflows.
            By default, every axis of the enclosing `shard_map` or `pmap`; `()` is none. Gradients
            are not averaged over it.

    >>> import autoprec, jax.numpy as jnp, optax
    >>> tx = autoprec.optimizer(optax.sgd(1e-3), "bf16")
    >>> w = jnp.bfloat16(1)
    >>> opt_state = tx.init(w)
    >>> for _ in range(8):  # Each step alone is too small for bfloat16.
    ...     updates, opt_state = tx.update(1.0, opt_state, w)
    ...     w = optax.apply_updates(w, updates)
    >>> print(w)
    0.992188
    """
    if not (callable(getattr(inner, "init", None)) and callable(getattr(inner, "update", None))):
        raise TypeError(
            f"{inner!r} is not an Optax optimizer. Pass one first, and the policy second: "
            "autoprec.optimizer(optax.adamw(1e-3), 'bf16')."
        )
    default_scale = "dynamic" if uses_fp16(get_policy(policy)) else "off"
    check_count("accumulate", accumulate, "Pass the number of micro-batches in a step, such as 4.")
    if not isinstance(rounding, str) or squash(rounding) not in ROUNDINGS:
        raise ValueError(
            f"rounding={rounding!r} does not exist.{suggest(str(rounding), ROUNDINGS)} "
            f"Use one of {', '.join(ROUNDINGS)}."
        )
    state_dtype = F32 if state_dtype is None else parse_dtype(state_dtype, "state_dtype")
    if state_dtype == FP16:
        raise ValueError(
            "state_dtype=float16 lacks the range for moments: the square of a gradient of 1e-4 "
            "is zero in it. Use bfloat16."
        )
    storage = Storage(optax.with_extra_args_support(inner), squash(rounding), state_dtype)
    settings = get_loss_scale(default_scale if is_auto(loss_scale) else loss_scale)
    tx = _Optimizer(storage, settings, int(accumulate), axis_name)
    return optax.GradientTransformationExtraArgs(tx.init, tx.update)


@dataclasses.dataclass(frozen=True, eq=False)
class _Optimizer:
    storage: Storage
    loss_scale: LossScale
    accumulate: int
    axis_name: Hashable | None

    def init(self, params: optax.Params) -> OptimizerState:
        with as_written():
            window = Window.empty(_trained(params)) if self.accumulate > 1 else None
            progress = Progress.start(self.loss_scale)
            return OptimizerState(progress, *self.storage.init(params), window)

    def update(
        self,
        grads: optax.Updates,
        state: OptimizerState,
        params: optax.Params | None = None,
        *,
        weight: Any = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, OptimizerState]:
        checks.check_extra_args(extra_args)
        with as_written():
            grads = widen(jax.tree.map(jnp.asarray, grads))
            params = checks.check_update(self.init, grads, state, params)
            weight = None if weight is None else check_weight(weight, "weight")
            run = self._step_now if state.window is None else self._add_to_window
            updates, state = run(grads, state, params, weight, extra_args)
        warn_if_stuck(state.progress)
        return updates, state

    def _step_now(
        self, grads: Any, state: OptimizerState, params: Any, weight: Any, extra_args: Any
    ) -> tuple[optax.Updates, OptimizerState]:
        finite, apply = self._decide(grads, jnp.ones((), F32) if weight is None else weight)
        updates, stepped = self._step(grads, state, params, extra_args)
        # Skips are rare, and a select fuses into the update where a branch would stall a GPU.
        updates, state = select(apply, (updates, stepped), (_no_change(updates), state))
        progress = state.progress.after_step(self.loss_scale, finite, apply)
        return updates, state._replace(progress=progress)

    def _add_to_window(
        self, grads: Any, state: OptimizerState, params: Any, weight: Any, extra_args: Any
    ) -> tuple[optax.Updates, OptimizerState]:
        assert state.window is not None
        value = extra_args.get("value")
        weight = jnp.ones((), F32) if weight is None else weight
        window = state.window.add(grads, 0 if value is None else value, weight)
        finite, apply = self._decide(window.grads, window.weight)  # An overflow stays in the sum.
        last = window.seen >= self.accumulate
        state = state._replace(window=None)

        def step() -> tuple[optax.Updates, OptimizerState]:
            mean_value, mean_grads = window.mean()
            extra = extra_args if value is None else {**extra_args, "value": mean_value}
            return self._step(mean_grads, state, params, extra)

        def wait() -> tuple[optax.Updates, OptimizerState]:
            return _no_change(grads if params is None else widen(params)), state

        updates, new = _branch(last & apply, step, wait)
        progress = select(
            last,
            state.progress.after_step(self.loss_scale, finite, apply),
            state.progress._replace(healthy=finite),
        )
        window = select(last, jax.tree.map(jnp.zeros_like, window), window)
        return updates, new._replace(progress=progress, window=window)

    def _step(
        self, grads: Any, state: OptimizerState, params: Any, extra_args: Any
    ) -> tuple[optax.Updates, OptimizerState]:
        updates, inner, remainders = self.storage.step(
            grads, state.inner, state.remainders, params, state.progress.applied, extra_args
        )
        return updates, state._replace(inner=inner, remainders=remainders)

    def _decide(self, grads: Any, weight: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns whether nothing overflowed, and whether to step, the same on every device."""
        finite = (weight == 0) | all_finite((grads, weight))
        votes = jnp.stack([finite, finite & (weight > 0)])
        axes = self.axis_name
        if axes is None:
            axes = tuple(jax.sharding.get_abstract_mesh().manual_axes)
        if axes != ():
            votes = lax.pmin(votes.astype(jnp.int32), axes) == 1
        return votes[0], votes[1]


def _trained(params: optax.Params) -> optax.Params:
    """Returns the part of `params` that has gradients."""
    return params.fast if isinstance(params, optax.LookaheadParams) else params


def _no_change(like: Any) -> optax.Updates:
    """Returns updates that leave every bit alone. Adding +0.0 would change a weight of -0.0."""
    return jax.tree.map(lambda x: jnp.full_like(x, -0.0), like)


def _branch(condition: jax.Array, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """`lax.cond`, except that an eager call does not compile both branches each time."""
    if is_tracer(condition):
        return lax.cond(condition, if_true, if_false)
    return if_true() if condition else if_false()
