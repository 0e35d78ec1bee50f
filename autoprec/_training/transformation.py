"""`optimizer`: decides whether a step is taken, and keeps the books."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from autoprec import _jax
from autoprec._cast.trees import widen
from autoprec._policy import late
from autoprec._policy.dtypes import F32, FP16, parse_dtype, squash, suggest
from autoprec._policy.policy import PolicyLike, read_policy, uses_fp16
from autoprec._training import blocks, checks, neighbours, owed, privacy, stuck
from autoprec._training.arrays import (
    all_finite,
    as_written,
    check_count,
    no_change,
    select,
    trained_part,
)
from autoprec._training.frozen import Trainable, read_by
from autoprec._training.loss_scale import (
    DynamicLossScale,
    LossScale,
    LossScaleLike,
    get_loss_scale,
    is_auto,
)
from autoprec._training.progress import Progress, UnscaledProgress
from autoprec._training.state import OptimizerState
from autoprec._training.storage import INT8, ROUNDINGS, Storage
from autoprec._training.window import Window, check_weight, first_window, shared_weight


def optimizer(
    inner: optax.GradientTransformation,
    policy: PolicyLike,
    *,
    loss_scale: "LossScaleLike | None" = None,
    accumulate: int = 1,
    rounding: str = "kahan",
    state_dtype: Any = None,
    axis_name: Hashable | None = None,
    trainable: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Returns `inner` with loss scaling, skipping, accumulation and 16-bit weights taken care of.

    `update` takes unscaled gradients, as `autoprec.value_and_grad` returns them. If one that
    `inner` reads is not finite, the updates are zero and `inner`'s state, `opt_state.inner`, stays
    as it was. `inner` always computes in float32. Updates for 16-bit parameters are float32 too:
    apply them with `optax.apply_updates`.

    `update` also takes `weight=`, the micro-batch's share of its window, such as a token count.
    Other keyword arguments go on to `inner`.

    Args:
        inner: Any Optax optimizer. Put clipping and weight decay inside it.
        policy: The policy that the model runs under. It chooses the default loss scale.
        loss_scale: A `DynamicLossScale`, a `StaticLossScale`, one of jmp's, a number, "dynamic"
            or "off". None or "auto" is dynamic if `policy` or a parameter has fp16, else 1.
            Like `policy`, it may be a flag, which `init` and `update` read.
        accumulate: How many calls of `update` make one step of `inner`, on their weighted mean.
            The other calls return zeros.
        rounding: How 16-bit parameters take a step. "kahan" keeps what rounding drops in two
            more bytes per parameter. "stochastic" is right on average, and needs no memory.
            "nearest" loses every step that is smaller than half the gap between two values.
        state_dtype: bfloat16 stores `inner`'s moments in half the memory, rounded stochastically.
            "int8" stores them in a quarter, except those of fewer than 4096 elements. Its copies
            of the weights stay in float32.
        axis_name: The mapped axis, or a tuple of them, whose devices all skip if one overflows.
            By default, every axis of the enclosing `shard_map` or `pmap`; `()` is none. Gradients
            are not averaged over it.
        trainable: A tree of bools shaped like the parameters or a prefix of them, or a function
            from the parameters to one. The other leaves get updates of zero and no state, and
            `inner` sees None in their place.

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
    read, chosen = late.reader(read_policy, policy), late.reader(_chosen_scale, loss_scale)
    check_count("accumulate", accumulate, "Pass the number of micro-batches in a step, such as 4.")
    if not isinstance(rounding, str) or squash(rounding) not in ROUNDINGS:
        raise ValueError(
            f"rounding={rounding!r} does not exist.{suggest(str(rounding), ROUNDINGS)} "
            f"Use one of {', '.join(ROUNDINGS)}."
        )
    state_dtype = _state_dtype(state_dtype)
    storage = Storage(optax.with_extra_args_support(inner), squash(rounding), state_dtype)

    def suited(params: optax.Params | None) -> _Optimizer:
        """Parameters in float16 have gradients in it, whatever the policy says."""
        dtypes = (getattr(x, "dtype", None) for x in jax.tree.leaves(params))
        in_fp16 = uses_fp16(read()) or FP16 in dtypes
        scale = chosen() or get_loss_scale("dynamic" if in_fp16 else "off")
        return _Optimizer(storage, scale, int(accumulate), axis_name, trainable)

    def update(grads: Any, state: Any, params: Any = None, **options: Any) -> tuple[Any, Any]:
        return suited(params).update(grads, state, params, **options)

    return optax.GradientTransformationExtraArgs(lambda params: suited(params).init(params), update)


def _chosen_scale(value: Any) -> LossScale | None:
    value = late.value_of(value)
    return None if is_auto(value) else get_loss_scale(value)


def _state_dtype(value: Any) -> np.dtype:
    name = squash(value) if isinstance(value, str) else value
    if isinstance(name, (str, type, np.dtype)) and name in ("int8", jnp.int8, INT8):
        return INT8
    fix = "Use float32, bfloat16 or int8."
    dtype = F32 if value is None else parse_dtype(value, "state_dtype", fix)
    if dtype == FP16:
        raise ValueError(
            "state_dtype=float16 lacks the range for moments: the square of a gradient of 1e-4 "
            "is zero in it. Use bfloat16 or int8."
        )
    return dtype


class Start(NamedTuple):
    """A call of `init`: the inner optimizer, the trainable parameters and the new state."""

    inner: optax.GradientTransformationExtraArgs
    params: optax.Params
    state: OptimizerState


_starts = contextvars.ContextVar[list[Start] | None]("starts", default=None)


@contextlib.contextmanager
def recording_starts() -> Iterator[list[Start]]:
    """Yields the calls of `init` in its body. A chain gives no other way to the optimizer in it."""
    starts: list[Start] = []
    token = _starts.set(starts)
    try:
        yield starts
    finally:
        _starts.reset(token)


@dataclasses.dataclass(frozen=True, eq=False)
class _Optimizer:
    storage: Storage
    loss_scale: LossScale
    accumulate: int
    axis_name: Hashable | None
    trainable: Any

    def init(self, params: optax.Params) -> OptimizerState:
        with as_written():
            params = Trainable(self.trainable, params).hide(params)
            state = self._start(params)
        if (starts := _starts.get()) is not None:
            starts.append(Start(self.storage.inner, params, state))
        return state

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
        checks.check_is_state(state)
        with as_written():
            params = checks.check_params(grads, state, params)
            dynamic = isinstance(self.loss_scale, DynamicLossScale)
            neighbours.check(grads, params, dynamic=dynamic, rounds=self.storage.rounds(params))
            trainable = Trainable(self.trainable, grads if params is None else params)
            grads = widen(jax.tree.map(jnp.asarray, trainable.hide(grads)))
            params = None if params is None else trainable.hide(params)
            if weight is not None:
                axes = _jax.named_axes() if self.axis_name is None else self.axis_name
                weight = shared_weight(check_weight(weight, "weight"), grads, axes)
            run = self._pay_first if owed.is_pending(state.remainders) else self._update
            updates, new = run(grads, state, params, weight, trainable.extra_args(extra_args))
            updates = trainable.fill(stuck.shown_in_updates(updates, state.progress))
        stuck.warn(new.progress, depth=4)
        return updates, new

    def _pay_first(
        self, grads: Any, state: OptimizerState, params: Any, weight: Any, extra_args: Any
    ) -> tuple[optax.Updates, OptimizerState]:
        due, remainders = owed.taken(state.remainders, params)
        rest = state._replace(remainders=remainders)
        updates, new = self._update(grads, rest, owed.paid(params, due), weight, extra_args)
        settled = owed.settled(state.remainders, new.remainders)
        return owed.paid(updates, due), new._replace(remainders=settled)

    def _update(
        self, grads: Any, state: OptimizerState, params: Any, weight: Any, extra_args: Any
    ) -> tuple[optax.Updates, OptimizerState]:
        like = grads if params is None else params
        expected = jax.eval_shape(self._start, like)
        state = state._replace(inner=self.storage.upgrade(state.inner, expected.inner, like))
        compared = state, expected
        if self.storage.state_dtype == INT8 and _jax.named_axes():  # A shard may look small.
            compared = jax.eval_shape(blocks.unpacked, compared)
        checks.check_layout(*compared)
        if isinstance(expected.progress, UnscaledProgress):  # The state may be an fp16 run's.
            state = state._replace(progress=UnscaledProgress(*state.progress))
        run = self._step_now if state.window is None else self._add_to_window
        return run(grads, state, params, weight, extra_args)

    def _start(self, params: optax.Params) -> OptimizerState:
        inner, remainders = self.storage.init(params)
        window = first_window(trained_part(params), inner) if self.accumulate > 1 else None
        return OptimizerState(Progress.start(self.loss_scale), inner, remainders, window)

    def _step_now(
        self, grads: Any, state: OptimizerState, params: Any, weight: Any, extra_args: Any
    ) -> tuple[optax.Updates, OptimizerState]:
        read = self._read(grads, state, params, extra_args)
        finite, apply = self._decide(grads, read, jnp.ones((), F32) if weight is None else weight)
        apply &= stuck.has_loss(state.progress, extra_args.get("value"))
        updates, stepped = self._step(grads, state, params, extra_args)
        # Skips are rare, and a select fuses into the update where a branch would stall a GPU.
        updates, state = select(apply, (updates, stepped), (no_change(updates), state))
        progress = state.progress.after_step(self.loss_scale, finite, apply)
        return updates, state._replace(progress=progress)

    def _add_to_window(
        self, grads: Any, state: OptimizerState, params: Any, weight: Any, extra_args: Any
    ) -> tuple[optax.Updates, OptimizerState]:
        assert state.window is not None
        stored_as, window = type(state.window), Window.of(state.window)
        state = state._replace(window=None)
        value = 0 if extra_args.get("value") is None else extra_args["value"]
        norm = privacy.clip_norm(self.storage.inner.update)
        examples = None if norm is None else privacy.Examples(grads, norm, self.accumulate)
        if examples:
            read = jax.tree.map(lambda _: True, grads)
            window = examples.add_to(window, value, weight)
        else:
            read = self._read(grads, state, params, extra_args)
            window = window.add(grads, value, jnp.ones((), F32) if weight is None else weight, read)
        # An overflow stays in the sum.
        finite, apply = self._decide(window.grads, read, window.weight)
        apply &= stuck.has_loss(state.progress, window.value)
        last = window.seen >= self.accumulate

        def step() -> tuple[optax.Updates, OptimizerState]:
            value, grads = window.mean()
            extra = _replacing(extra_args, value=value, grad=grads)
            return self._step(examples.repeat(grads) if examples else grads, state, params, extra)

        def wait() -> tuple[optax.Updates, OptimizerState]:
            return no_change(window.grads if params is None else widen(params)), state

        updates, new = _branch(last & apply, step, wait)
        progress = select(
            last,
            state.progress.after_step(self.loss_scale, finite, apply),
            state.progress._replace(healthy=finite),
        )
        emptied = select(last, jax.tree.map(jnp.zeros_like, window), window)
        return updates, new._replace(progress=progress, window=stored_as(*emptied))

    def _read(self, grads: Any, state: OptimizerState, params: Any, extra_args: Any) -> Any:
        """Returns a tree of bools that says which gradients the inner optimizer reads."""

        def step(grads: Any) -> Any:
            extra = _replacing(extra_args, grad=grads)
            inner = widen(blocks.unpacked(state.inner))
            return self.storage.inner.update(grads, inner, widen(params), **extra)

        return read_by(step, grads)

    def _step(
        self, grads: Any, state: OptimizerState, params: Any, extra_args: Any
    ) -> tuple[optax.Updates, OptimizerState]:
        updates, inner, remainders = self.storage.step(
            grads, state.inner, state.remainders, params, state.progress.applied, extra_args
        )
        return updates, state._replace(inner=inner, remainders=remainders)

    def _decide(self, grads: Any, read: Any, weight: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns whether nothing overflowed, and whether to step, the same on every device."""
        checked = jax.tree.map(lambda g, is_read: g if is_read else None, grads, read)
        finite = (weight == 0) | all_finite((checked, weight))
        votes = jnp.stack([finite, finite & (weight > 0)])
        axes = self.axis_name
        if axes is None:
            axes = tuple(jax.sharding.get_abstract_mesh().manual_axes)
        if axes != ():
            votes = lax.pmin(votes.astype(jnp.int32), axes) == 1
        return votes[0], votes[1]


def _replacing(extra_args: dict[str, Any], **new: Any) -> dict[str, Any]:
    """Returns `extra_args` with `new` values for those arguments that it has."""
    return {name: x if x is None else new.get(name, x) for name, x in extra_args.items()}


def _branch(condition: jax.Array, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """`lax.cond`, except that an eager call does not compile both branches each time."""
    if _jax.is_tracer(condition):
        return lax.cond(condition, if_true, if_false)
    return if_true() if condition else if_false()
