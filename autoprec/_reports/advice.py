"""What an audit recommends: a loss scale, and a policy that meets a tolerance."""

import dataclasses
import functools
import math
from collections.abc import Collection

from autoprec._policy.dtypes import FP16
from autoprec._policy.policy import Policy
from autoprec._reports import matmuls, ranges, search, walk
from autoprec._reports.findings import Audit
from autoprec._reports.trials import Outcome, Trials

_MARGIN = 4  # Other batches have larger gradients than the audited one.
_LARGEST_SCALE = 2.0**24
_TIGHTENINGS = (1, 0.9, 0.7, 0.4, 0)
_UNNAMED = (
    "Ops outside any module can only be widened together. Put layers under jax.named_scope to get "
    "a rule for each."
)


def recommended_scale(trials: Trials, widened: Collection[search.Path] = ()) -> float:
    """Returns the largest safe power of two for the layers in fp16, leaving out `widened`."""
    gradients = trials.reference.fp16_gradients
    largest = max((gradients[path] for path in gradients if path not in widened), default=0)
    if not largest:
        return 1.0
    room = ranges.limits(FP16)[1] / (_MARGIN * largest)
    return min(2.0 ** math.floor(math.log2(room)), _LARGEST_SCALE)


def with_policy(report: Audit, trials: Trials, tolerance: float, fixed_scale: bool) -> Audit:
    """Returns `report` with the result of a search for a policy within `tolerance`."""
    base = report.audited_policy

    def scale(choice: search.Choice) -> float:
        """A layer that has left fp16 no longer holds the scale down."""
        if fixed_scale or not trials.differentiates:
            return report.loss_scale
        return recommended_scale(trials, choice)

    layers, ruled = _layers(trials, base, trials.run(base, scale({})))
    candidate = functools.partial(search.with_rules, base, layers=layers, ruled=ruled)
    try_bf16 = base.compute not in ("f32", "bf16", "bf16x3", "bf16x6")

    def passes(choice: search.Choice, limit: float) -> bool:
        return trials.run(candidate(choice), scale(choice)).meets(limit)

    # Compiling is slow, so only the answer is compiled. XLA's fusions round a little differently;
    # if that tips it over the tolerance, search again with room to spare.
    for share in _TIGHTENINGS if trials.is_finite else ():
        check = functools.partial(passes, limit=share * tolerance)
        found = search.fewest_layers(layers, check, try_bf16=try_bf16)
        choice = dict.fromkeys(layers, "f32") if found is None else found
        if passes(choice, tolerance):
            policy = candidate(choice)
            error = trials.run(policy, scale(choice), compiled=True).worst
            if error <= tolerance:
                return dataclasses.replace(
                    report,
                    tolerance=tolerance,
                    policy=policy,
                    policy_error=error,
                    policy_scale=scale(choice),
                    notes=(*report.notes, _UNNAMED) if () in choice else report.notes,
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
