"""`audit`: where real data overflows or loses accuracy, and what to change."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from autoprec import _compat
from autoprec._policy.dtypes import FP16
from autoprec._policy.policy import Policy, PolicyLike, get_policy
from autoprec._reports import fp8, matmuls, ranges, search, walk
from autoprec._reports.call import ArgNums, Call, check_arguments
from autoprec._reports.findings import Audit
from autoprec._reports.trials import Outcome, Trials
from autoprec._reports.watch import Overflow

_MARGIN = 4  # Other batches have larger gradients than the audited one.
_LARGEST_SCALE = 2.0**24
_TIGHTENINGS = (1, 0.9, 0.7, 0.4, 0)
_UNNAMED = (
    "Ops outside any module can only be widened together. Put layers under jax.named_scope to get "
    "a rule for each."
)


def audit(
    fn: Callable[..., Any],
    policy: PolicyLike,
    *,
    tolerance: float | None = None,
    loss_scale: float | None = None,
    argnums: ArgNums = 0,
) -> Callable[..., Audit]:
    """Returns a function that runs `fn` under `policy` and in float32, and compares the two.

    If `fn` returns a scalar loss, or a tuple that starts with one, its gradient is audited too.
    The report prints as a table, shows as HTML in a notebook, draws each matmul's range with
    `plot()`, and holds its data in `overflow`, `underflow`, `error`, `gradient_error`, `matmuls`,
    `recommended_scale` and `policy`. It runs one op at a time, so give it one small batch.

    Args:
        fn: A loss, or any other function that JAX can trace and that has no side effects.
        policy: The policy to audit. It replaces one that `fn` was wrapped with.
        tolerance: If given, the report's `policy` widens as few layers as the search can so that
            nothing overflows, and the result and gradient have at most this relative error.
        loss_scale: The scale to run the backward pass at. Without it the report describes an
            unscaled run, and the search for a policy assumes the recommended scale.
        argnums: The arguments to differentiate, as in `jax.grad`; None for the forward pass alone.

    >>> import autoprec, jax, jax.numpy as jnp
    >>> def model(x):
    ...     with jax.named_scope("big"):
    ...         return x @ x
    >>> report = autoprec.audit(model, "fp16", tolerance=0.01)(jnp.full((2, 2), 300.0))
    >>> report.overflow.module, report.policy
    ('big', Policy('fp16', modules={'big': 'bf16'}))
    """
    check_arguments("audit", fn, argnums)
    audited = get_policy(policy)
    _check_positive("tolerance", tolerance, "a relative error such as 0.01")
    _check_positive("loss_scale", loss_scale, "a number such as 2.0**15")

    def run(*args: Any, **kwargs: Any) -> Audit:
        trials = Trials(Call(fn, args, kwargs, argnums), audited)
        if loss_scale is not None and not trials.differentiates:
            raise ValueError(
                f"loss_scale={loss_scale} would have no effect, since {trials.why_forward_only}. "
                "Audit the loss function itself, or leave loss_scale out."
            )
        scale = float(loss_scale or 1)
        report = _report(trials, audited, scale, explain_forward_only=argnums is not None)
        if tolerance is None:
            return report
        if loss_scale is None and trials.differentiates:
            scale = report.recommended_scale or 1
        return _with_policy(report, trials, float(tolerance), scale)

    return run


def _check_positive(name: str, value: Any, example: str) -> None:
    if value is None:
        return
    is_scalar = isinstance(value, (jax.Array, np.ndarray)) and not value.shape
    if isinstance(value, bool) or not (isinstance(value, numbers.Real) or is_scalar):
        raise TypeError(f"{name}={value!r} is not a number. Pass {example}.")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name}={value!r} is not positive and finite. Pass {example}.")


def _report(trials: Trials, policy: Policy, scale: float, explain_forward_only: bool) -> Audit:
    reference = trials.reference
    outcome = trials.run(policy, scale)
    recommended = scaled = None
    if trials.differentiates:
        recommended = _recommended_scale(reference.largest_fp16_gradient)
        scaled = trials.run(policy, recommended).gradient_error
    rows = {
        key: matmuls.describe(measured, scale, recommended)
        for key, measured in reference.matmuls.items()
    }
    lossy = (key for key, m in reference.backward_order.items() if matmuls.underflows(m, scale))
    overflow = outcome.overflow or _float32_overflow(trials)
    return Audit(
        audited_policy=policy,
        loss_scale=scale,
        error=outcome.error,
        gradient_error=outcome.gradient_error,
        overflow=overflow,
        underflow=next((rows[key] for key in lossy), None),
        matmuls=tuple(rows.values()),
        recommended_scale=recommended,
        scaled_gradient_error=scaled,
        notes=tuple(_notes(trials, explain_forward_only)),
    )


def _recommended_scale(largest: float) -> float:
    if not largest:
        return 1.0
    room = ranges.limits(FP16)[1] / (_MARGIN * largest)
    return min(2.0 ** math.floor(math.log2(room)), _LARGEST_SCALE)


def _float32_overflow(trials: Trials) -> Overflow | None:
    overflows = trials.reference.overflows
    if trials.is_finite or not overflows:
        return None
    return dataclasses.replace(overflows[0], in_float32=True)


def _notes(trials: Trials, explain_forward_only: bool) -> Iterator[str]:
    call = trials.call
    if not trials.is_finite:
        yield "The float32 run is not finite either, so no policy can mend it."
        for name, array in zip(call.names, call.arrays, strict=True):
            if walk.is_float(array) and not np.isfinite(_compat.to_numpy(array)).all():
                yield f"{name} already holds inf or NaN."
                break
    if call.as_written.has_backward:
        yield "The function takes its own gradient. For advice on the loss scale, audit the loss."
    elif explain_forward_only and not trials.differentiates:
        yield f"This covers the forward pass only, since {trials.why_forward_only}."
    if any(fp8.is_delayed(measured.site.format) for measured in trials.reference.matmuls.values()):
        yield "Delayed scaling is measured without a history, as on its first step."
    if call.has_exceptions:
        yield "Autocast blocks around a small part of the function kept their own policies."


def _with_policy(report: Audit, trials: Trials, tolerance: float, scale: float) -> Audit:
    base = report.audited_policy
    layers, ruled = _layers(trials, base, trials.run(base, scale))
    candidate = functools.partial(search.with_rules, base, layers=layers, ruled=ruled)
    try_bf16 = base.compute not in ("f32", "bf16", "bf16x3", "bf16x6")

    def passes(choice: search.Choice, limit: float) -> bool:
        return trials.run(candidate(choice), scale).meets(limit)

    # Compiling is slow, so only the answer is compiled. XLA's fusions round a little differently;
    # if that tips it over the tolerance, search again with room to spare.
    for share in _TIGHTENINGS if trials.is_finite else ():
        check = functools.partial(passes, limit=share * tolerance)
        found = search.fewest_layers(layers, check, try_bf16=try_bf16)
        choice = dict.fromkeys(layers, "f32") if found is None else found
        if passes(choice, tolerance):
            policy = candidate(choice)
            error = trials.run(policy, scale, compiled=True).worst
            if error <= tolerance:
                notes = (*report.notes, _UNNAMED) if () in choice else report.notes
                return dataclasses.replace(
                    report, tolerance=tolerance, policy=policy, policy_error=error, notes=notes
                )
    return dataclasses.replace(report, tolerance=tolerance)


def _layers(
    trials: Trials, policy: Policy, outcome: Outcome
) -> tuple[list[search.Path], set[search.Path]]:
    """Returns the modules with narrow arithmetic, the worst first, and those under a rule."""
    harm: dict[search.Path, float] = {}
    ruled = set()
    for eqn, _, place, _ in walk.walk(trials.program(policy).jaxpr.jaxpr):
        mark = place.mark
        if mark is None or place.backward or not walk.is_arithmetic(eqn):
            continue
        if mark.ran_in not in ("", "f32") or any(walk.is_narrow(var.aval) for var in eqn.invars):
            harm[place.path] = 0
            if mark.origin:
                ruled.add(place.path)
    for measured in trials.reference.matmuls.values():
        if measured.place.path in harm:
            harm[measured.place.path] += matmuls.harm(measured)
    first = outcome.overflow.module if outcome.overflow else None
    return sorted(harm, key=lambda path: ("/".join(path) != first, -harm[path])), ruled
