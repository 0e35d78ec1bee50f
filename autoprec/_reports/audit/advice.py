"""What an audit recommends: a loss scale, and a policy that meets a tolerance."""

import dataclasses
import functools
import math
from collections.abc import Collection, Iterator

from autoprec._frameworks.calls import Path
from autoprec._policy.dtypes import FP16
from autoprec._policy.policy import Policy
from autoprec._reports.audit import matmuls, ranges, search
from autoprec._reports.audit.clock import OutOfTime
from autoprec._reports.audit.trials import Outcome, Tolerance, Trials
from autoprec._reports.audit.watch import Overflow
from autoprec._reports.visits import is_arithmetic, is_short_float

_MARGIN = 4  # Other batches have larger gradients than the audited one.
_LARGEST_SCALE = 2.0**24
_TIGHTENINGS = (1, 0.9, 0.7, 0.4, 0)


def recommended_scale(trials: Trials, widened: Collection[Path] = ()) -> float:
    """Returns the largest safe power of two for the layers in fp16, leaving out `widened`."""
    gradients = trials.reference.fp16_gradients
    largest = max((gradients[path] for path in gradients if path not in widened), default=0)
    if not largest:
        return 1.0
    room = ranges.limits(FP16)[1] / (_MARGIN * largest)
    return min(2.0 ** math.floor(math.log2(room)), _LARGEST_SCALE)


@dataclasses.dataclass(frozen=True)
class Advice:
    """What a search found.

    Attributes:
        policy: A policy that met the tolerance in a compiled run, or None.
        choice: The layers that it widens.
        scale: The loss scale of that run.
        outcome: The errors of that run.
        timed_out: Whether the time budget ended the search.
    """

    policy: Policy | None = None
    choice: search.Choice = dataclasses.field(default_factory=dict)
    scale: float = 1.0
    outcome: Outcome | None = None
    timed_out: bool = False


def find_policy(
    trials: Trials, base: Policy, tolerance: Tolerance, scale: float | None, seconds: float | None
) -> Advice:
    """Returns `base` with the fewest layers widened that a search of `seconds` can find.

    Each policy runs at the loss scale that suits it, unless `scale` fixes one.
    """
    if not trials.is_finite:
        return Advice()
    clock, runs, timed_out = trials.clock, set(), False
    passed: list[search.Choice] = []

    def scale_for(choice: search.Choice) -> float:
        """A layer that has left fp16 no longer holds the scale down."""
        return scale or (recommended_scale(trials, choice) if trials.differentiates else 1.0)

    layers, ruled = _layers(trials, base, trials.first_overflow(base, scale_for({})))
    candidate = functools.partial(search.with_rules, base, layers=layers, ruled=ruled)
    try_bf16 = base.compute not in ("f32", "bf16", "bf16x3", "bf16x6")

    def passes(choice: search.Choice, share: float = 1) -> bool:
        runs.add(policy := candidate(choice))
        best = f"the best so far widens {min(map(len, passed))}" if passed else "none has passed"
        clock.stage = f"policy {len(runs)} widens {len(choice)} of {len(layers)} layers; {best}"
        outcome = trials.run(policy, scale_for(choice), plain=bool(choice))
        if tolerance.allows(outcome) and choice not in passed:
            passed.append(choice)
        return tolerance.allows(outcome, share)

    def answers() -> Iterator[search.Choice]:
        nonlocal timed_out
        everything = dict.fromkeys(layers, "f32")
        try:
            # Rewrites and XLA's fusions round a little differently. If that tips an answer over
            # the tolerance, search again with room to spare.
            for share in _TIGHTENINGS:
                with clock.budget(seconds):
                    check = functools.partial(passes, share=share)
                    found = search.fewest_layers(layers, check, try_bf16=try_bf16)
                yield everything if found is None else found
        except OutOfTime:
            timed_out = True
            yield from sorted(passed, key=lambda c: (len(c), list(c.values()).count("f32")))
            yield from [dict.fromkeys(layers, "bf16")] if try_bf16 else []
            yield everything

    for choice in filter(passes, answers()):
        # Compiling is slow, so only answers are compiled.
        clock.stage = f"checking under jit a policy that widens {len(choice)} layers"
        outcome = trials.run(candidate(choice), scale_for(choice), compiled=True)
        if tolerance.allows(outcome):
            return Advice(candidate(choice), choice, scale_for(choice), outcome, timed_out)
    return Advice(timed_out=timed_out)


def _layers(
    trials: Trials, policy: Policy, overflow: Overflow | None
) -> tuple[list[Path], set[Path]]:
    """Returns the modules with narrow arithmetic, the worst first, and those under a rule."""
    harm: dict[Path, float] = {}
    ruled = set()
    for eqn, _, place, _ in trials.call.forward(policy, plain=True).visits:
        mark = place.mark
        if mark is None or place.backward or not is_arithmetic(eqn):
            continue
        if mark.ran_in not in ("", "f32") or any(is_short_float(var.aval) for var in eqn.invars):
            harm[place.path] = 0
            if mark.origin:
                ruled.add(place.path)
    for measured in trials.reference.matmuls.values():
        if measured.place.path in harm:
            harm[measured.place.path] += matmuls.harm(measured)
    first = overflow.module if overflow else None
    return sorted(harm, key=lambda path: ("/".join(path) != first, -harm[path])), ruled
