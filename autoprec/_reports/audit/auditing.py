"""`audit`: where real data overflows or loses accuracy, and what to change."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from autoprec import _jax
from autoprec._formats.quantized import is_delayed
from autoprec._jax import is_inexact
from autoprec._policy import late
from autoprec._policy.policy import OFF, Policy, PolicyLike, read_policy
from autoprec._reports.audit import matmuls
from autoprec._reports.audit.advice import Advice, find_policy, recommended_scale
from autoprec._reports.audit.clock import Clock
from autoprec._reports.audit.findings import Audit
from autoprec._reports.audit.trials import IS_A_STEP, Outcome, Tolerance, Trials
from autoprec._reports.audit.watch import Overflow
from autoprec._reports.call import ArgNums, UserCall, check_arguments

_UNNAMED = (
    "Ops outside any module can only be widened together. Put layers under jax.named_scope to get "
    "a rule for each."
)


def audit(
    fn: Callable[..., Any],
    policy: PolicyLike,
    *,
    tolerance: float | None = None,
    absolute_tolerance: float | None = None,
    time_budget: float | None = None,
    loss_scale: float | None = None,
    argnums: ArgNums = 0,
    progress: bool = True,
) -> Callable[..., Audit]:
    """Returns a function that runs `fn` under `policy` and in float32, and compares the two.

    If `fn` returns a scalar loss, or a tuple that starts with one, its gradient is audited too,
    also if the loss holds a gradient penalty.
    The report prints its verdict and its worst matmuls, shows as HTML in a notebook, lists every
    matmul with `table()` and draws their ranges with `plot()`. Its data is in `needs_action`,
    `findings`, `overflow`, `underflow`, `error`, `gradient_error`, `absolute_error`, `matmuls`,
    `recommended_scale` and `policy`. It runs one op at a time, so give it one small batch.

    Args:
        fn: A loss, or any other function that JAX can trace and that has no side effects.
        policy: The policy to audit. It replaces one that `fn` was wrapped with.
        tolerance: If given, the report's `policy` widens as few layers as the search can so that
            nothing overflows, and the result and gradient have at most this relative error.
        absolute_tolerance: The same for the largest error of any one number that `fn` returns.
        time_budget: Seconds after which the search stops, and returns its best policy so far.
            The first measurements and the last check of that policy come on top.
        loss_scale: The scale to run the backward pass at. Without it the report describes an
            unscaled run, and the search runs each policy at the scale that suits it.
        argnums: The arguments to differentiate, as in `jax.grad`; None for the forward pass alone.
        progress: Whether to say on stderr, every few seconds, what the audit is doing.

    >>> import autoprec, jax, jax.numpy as jnp
    >>> def model(x):
    ...     with jax.named_scope("big"):
    ...         return x @ x
    >>> report = autoprec.audit(model, "fp16", tolerance=0.01)(jnp.full((2, 2), 300.0))
    >>> report.overflow.module, report.policy
    ('big', Policy('fp16', modules={'big': 'bf16'}))
    """
    check_arguments("audit", fn, argnums)
    read = late.reader(read_policy, policy)
    bounds = Tolerance(
        _positive("tolerance", tolerance, "a relative error such as 0.01"),
        _positive("absolute_tolerance", absolute_tolerance, "an error such as 0.05"),
    )
    seconds = _positive("time_budget", time_budget, "seconds, such as 60")
    scale = _positive("loss_scale", loss_scale, "a number such as 2.0**15")
    searches = bool(bounds.relative or bounds.absolute)
    if seconds and not searches:
        raise ValueError(
            f"time_budget={time_budget} would have no effect, since there is nothing to search "
            "for. Pass tolerance or absolute_tolerance too."
        )

    def run(*args: Any, **kwargs: Any) -> Audit:
        audited = read()
        if searches and audited.compute == OFF:
            raise ValueError(
                "Under the policy 'off' there is no layer to widen, so a tolerance would have no "
                "effect. Audit a format such as 'bf16', or leave the tolerance out."
            )
        trials = Trials(UserCall(fn, args, kwargs, argnums), audited, Clock(progress=progress))
        if scale and not trials.differentiates:
            raise ValueError(
                f"loss_scale={loss_scale} would have no effect, since {trials.why_forward_only}. "
                "Audit the loss function itself, or leave loss_scale out."
            )
        trials.clock.stage = "running the audited policy"
        trials.first_overflow(audited, scale or 1.0)
        advice = find_policy(trials, audited, bounds, scale, seconds) if searches else Advice()
        notes = _notes(trials, explain_forward_only=argnums is not None)
        report = _report(trials, audited, scale or 1.0, bounds, advice)
        return dataclasses.replace(report, notes=(*notes, *[_UNNAMED] * (() in advice.choice)))

    return run


def _positive(name: str, value: Any, example: str) -> float | None:
    if value is None:
        return None
    is_scalar = isinstance(value, (jax.Array, np.ndarray)) and not value.shape
    if isinstance(value, bool) or not (isinstance(value, numbers.Real) or is_scalar):
        raise TypeError(f"{name}={value!r} is not a number. Pass {example}.")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name}={value!r} is not positive and finite. Pass {example}.")
    return float(value)


def _report(
    trials: Trials, policy: Policy, scale: float, bounds: Tolerance, advice: Advice
) -> Audit:
    reference, found = trials.reference, advice.outcome
    outcome = scaled = trials.run(policy, scale)
    recommended = None
    if trials.differentiates:
        trials.clock.stage = "running at the recommended loss scale"
        recommended = recommended_scale(trials, advice.choice)
        scaled = trials.run(advice.policy or policy, recommended)
    limit = bounds.relative or matmuls.NOTICEABLE

    def judged(scale: float, run: Outcome) -> matmuls.Judged:
        return matmuls.Judged(scale, is_off=(run.gradient_error or 0) > limit)

    runs = judged(scale, outcome), judged(recommended or scale, scaled)
    rows = {
        key: matmuls.describe(measured, *runs, limit, measured.place.path in advice.choice)
        for key, measured in reference.matmuls.items()
    }
    backward = (rows[key] for key in reference.backward_order)
    overflow = trials.first_overflow(policy, scale) or _float32_overflow(trials)
    if overflow and trials.differentiates and not overflow.backward:
        overflow = _with_true_pass(overflow, trials.call, policy)
    return Audit(
        audited_policy=policy,
        loss_scale=scale,
        error=outcome.error,
        gradient_error=outcome.gradient_error,
        absolute_error=outcome.absolute_error,
        overflow=overflow,
        underflow=next((m for m in backward if (m.lost_norm or 0) > matmuls.NOTICEABLE), None),
        matmuls=tuple(rows.values()),
        recommended_scale=recommended,
        scaled_gradient_error=scaled.gradient_error,
        tolerance=bounds.relative,
        absolute_tolerance=bounds.absolute,
        policy=advice.policy,
        policy_error=found.worst if found else None,
        policy_absolute_error=found.absolute_error if found else None,
        policy_scale=advice.scale,
        timed_out=advice.timed_out,
    )


def _float32_overflow(trials: Trials) -> Overflow | None:
    overflows = trials.reference.overflows
    if trials.is_finite or not overflows:
        return None
    return dataclasses.replace(overflows[0], in_float32=True)


def _with_true_pass(overflow: Overflow, call: UserCall, policy: Policy) -> Overflow:
    """JAX computes part of each derivative, such as a square root's, beside the forward ops."""
    forward = call.forward(policy, plain=True).visits
    ops = {(visit.eqn.primitive.name, visit.place.source) for visit in forward}
    is_cast = overflow.op == "convert_element_type"
    in_forward = is_cast or (overflow.op, overflow.source) in ops
    return dataclasses.replace(overflow, backward=not in_forward)


def _notes(trials: Trials, explain_forward_only: bool) -> Iterator[str]:
    call = trials.call
    if not trials.is_finite:
        yield "The float32 run is not finite either, so no policy can mend it."
        for name, array in zip(call.names, call.arrays, strict=True):
            if is_inexact(array) and not np.isfinite(_jax.to_numpy(array)).all():
                yield f"{name} already holds inf or NaN."
                break
    if trials.why_forward_only == IS_A_STEP:
        yield f"No gradient was added, since {IS_A_STEP}. For advice on the scale, audit the loss."
    elif explain_forward_only and not trials.differentiates:
        yield f"This covers the forward pass only, since {trials.why_forward_only}."
    if any(is_delayed(measured.probed.format) for measured in trials.reference.matmuls.values()):
        yield "Delayed scaling is measured without a history, as on its first step."
    if call.has_exceptions:
        yield "Autocast blocks around a small part of the function kept their own policies."
