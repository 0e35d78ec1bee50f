"""Runs one call under any number of policies, and compares each run with float32."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from autoprec import _jax
from autoprec._blocks import kernels
from autoprec._jax import is_inexact
from autoprec._policy.policy import Policy
from autoprec._reports.audit.clock import Clock
from autoprec._reports.audit.fp8 import run_first_step
from autoprec._reports.audit.probe import probed_matmul
from autoprec._reports.audit.reference import Reference, squared_norm
from autoprec._reports.audit.watch import Overflow, Watcher
from autoprec._reports.call import Traced, UserCall

IS_A_STEP = "the function returns its own gradient, or a training step's results"


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How one run differed from float32. See `Audit` for the three errors."""

    error: float
    gradient_error: float | None
    absolute_error: float
    overflow: Overflow | None

    @property
    def worst(self) -> float:
        return max(self.error, self.gradient_error or 0)


@dataclasses.dataclass(frozen=True)
class Tolerance:
    """The bounds that the user set on the relative errors, and on the absolute one."""

    relative: float | None
    absolute: float | None

    def allows(self, outcome: Outcome, share: float = 1) -> bool:
        """Returns whether nothing overflowed, and the errors are within `share` of the bounds."""
        errors = (outcome.worst, self.relative), (outcome.absolute_error, self.absolute)
        return (
            outcome.overflow is None
            and math.isfinite(outcome.worst)
            and all(bound is None or error <= share * bound for error, bound in errors)
        )


class Trials:
    """Makes the float32 run at once, and any other run when it is first asked for.

    Attributes:
        call: What is run.
        clock: What runs report their progress to.
        reference: The float32 run's measurements.
        differentiates: Whether runs include a backward pass that the function itself lacks.
        why_forward_only: The reason if they don't.
        is_finite: Whether the float32 run's results are.
    """

    def __init__(self, call: UserCall, policy: Policy, clock: Clock) -> None:
        for name, array in zip(call.names, call.arrays, strict=True):
            if isinstance(array, (jax.ShapeDtypeStruct, jax.core.Tracer)):
                raise TypeError(
                    f"audit needs real data, and {name} is a {type(array).__name__}. Pass arrays, "
                    "outside any jit; explain works on shapes alone."
                )
        if not any(is_inexact(x) for group in call.as_written.results for x in group):
            raise ValueError(
                "The function returns no floating-point array, so audit has nothing to compare. "
                "Return the loss or the logits."
            )
        self.call, self.clock = call, clock
        self.why_forward_only = _why_forward_only(call)
        self.differentiates = not self.why_forward_only
        self._arrays = [x if isinstance(x, jax.Array) else jax.device_put(x) for x in call.arrays]
        self._outcomes: dict[Any, Outcome] = {}

        clock.stage = "measuring each matmul in float32"
        with kernels.UNCAST(True):
            probed = self._trace(policy, probed_matmul, plain=True)
        self.reference = Reference(clock)
        self._expected = _grouped(probed, self.reference.run(probed.jaxpr, self._inputs(1)))
        if self.differentiates:
            loss, *_, grads = self._expected
            self.is_finite = all(np.isfinite(x).all() for x in loss + grads)
        else:
            self.is_finite = all(_is_finite_or_masked(x) for xs in self._expected for x in xs)

    def run(
        self, policy: Policy, scale: float, *, compiled: bool = False, plain: bool = False
    ) -> Outcome:
        """Runs under `policy`: op by op while watching for overflows, or else under jit.

        A `plain` run has no rewrites. It differs by roundings, and is quicker to trace.
        """
        key = policy, scale, compiled, plain
        if key not in self._outcomes:
            self.clock.tick()
            program = self._trace(policy, plain=plain)
            watcher = Watcher(self.clock, self.reference.overflows)
            if compiled:
                outputs = jax.jit(jaxpr_as_fun(program.jaxpr))(*self._inputs(scale))
            else:
                outputs = watcher.run(program.jaxpr, self._inputs(scale))
            groups = _grouped(program, outputs)
            if self.differentiates:
                error = _error(groups[0], self._expected[0])
                gradient_error = _error(groups.pop(), self._expected[-1], scale)
            else:
                error, gradient_error = max(map(_error, groups, self._expected)), None
            absolute = max(map(_absolute_error, groups, self._expected))
            self._outcomes[key] = Outcome(error, gradient_error, absolute, watcher.unexpected)
        return self._outcomes[key]

    def first_overflow(self, policy: Policy, scale: float) -> Overflow | None:
        """Rewrites move and merge ops, so a plain run says best where the trouble starts."""
        outcome = self.run(policy, scale)
        if outcome.overflow is None and math.isfinite(outcome.worst):
            return None
        return self.run(policy, scale, plain=True).overflow or outcome.overflow

    def _trace(self, policy: Policy, matmul: Any = None, *, plain: bool = False) -> Traced:
        if self.differentiates:
            return self.call.with_backward(policy, matmul or run_first_step, plain=plain)
        return self.call.forward(policy, matmul, plain=plain)

    def _inputs(self, scale: float) -> list[Any]:
        return [*self._arrays, np.float32(scale)] if self.differentiates else self._arrays


def _why_forward_only(call: UserCall) -> str:
    forward = call.as_written
    if forward.has_backward and not _is_a_loss(forward):
        return IS_A_STEP
    if why := call.why_no_backward(forward):
        return why
    if [x.shape for x in forward.results[0]] != [()]:
        return "the function's first result is not a scalar loss"
    return ""


def _is_a_loss(program: Traced) -> bool:
    """A loss may use a gradient, as a GAN's does. A step returns one, or its effect, beside it."""
    shapes = [[x.shape for x in group] for group in program.results]
    if shapes[0] != [()]:
        return False
    return program.first_result().has_backward or not any(map(any, shapes))


def _grouped(program: Traced, outputs: Sequence[Any]) -> list[list[np.ndarray]]:
    remaining = iter(outputs)
    groups = [[next(remaining) for _ in group] for group in program.results]
    floats = [[x for x in group if isinstance(x, float) or is_inexact(x)] for group in groups]
    return [[_jax.to_numpy(x) for x in group] for group in floats]


def _is_finite_or_masked(x: np.ndarray) -> bool:
    """Logits may hold -inf on purpose."""
    finite = np.isfinite(x)
    return bool(finite.all() or (finite.any() and (finite | (x == -np.inf)).all()))


def _difference(found: np.ndarray, expected: np.ndarray, scale: float = 1) -> np.ndarray:
    found = found.astype(np.result_type(np.float32, expected.dtype)) / scale
    with np.errstate(invalid="ignore", over="ignore"):
        return np.where(found == expected, 0, found - expected)  # Equal infinities agree.


def _error(found: Sequence[np.ndarray], expected: Sequence[np.ndarray], scale: float = 1) -> float:
    pairs = zip(found, expected, strict=True)
    difference = sum(squared_norm(_difference(a, b, scale)) for a, b in pairs)
    size = sum(squared_norm(np.where(np.isinf(b), 0, b)) for b in expected)
    if math.isinf(difference) or (difference and not size):
        return math.inf
    return math.sqrt(difference / (size or 1))


def _absolute_error(found: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """A metric that is NaN in float32 too, such as a mean of nothing, has no error."""
    errors = [
        float(np.abs(_difference(a, b)).max(initial=0, where=~np.isnan(b)))
        for a, b in zip(found, expected, strict=True)
    ]
    return math.inf if any(map(math.isnan, errors)) else max(errors, default=0.0)
