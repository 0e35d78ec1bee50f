"""Runs one call under any number of policies, and compares each run with float32."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from autoprec import _jax
from autoprec._policy.policy import Policy
from autoprec._reports.call import Call, Program
from autoprec._reports.fp8 import run_first_step
from autoprec._reports.probe import probed_matmul
from autoprec._reports.reference import Reference, squared_norm
from autoprec._reports.walk import is_float
from autoprec._reports.watch import Overflow, Watcher


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How one run differed from float32. Errors are relative, in the Euclidean norm."""

    error: float
    gradient_error: float | None
    overflow: Overflow | None

    @property
    def worst(self) -> float:
        return max(self.error, self.gradient_error or 0)

    def meets(self, tolerance: float) -> bool:
        return self.overflow is None and self.worst <= tolerance


class Trials:
    """Makes the float32 run at once, and any other run when it is first asked for.

    Attributes:
        call: What is run.
        reference: The float32 run's measurements.
        differentiates: Whether runs include a backward pass that the function itself lacks.
        why_forward_only: The reason if they don't.
        is_finite: Whether the float32 run's results are.
    """

    def __init__(self, call: Call, policy: Policy) -> None:
        for name, array in zip(call.names, call.arrays, strict=True):
            if isinstance(array, (jax.ShapeDtypeStruct, jax.core.Tracer)):
                raise TypeError(
                    f"audit needs real data, and {name} is a {type(array).__name__}. Pass arrays, "
                    "outside any jit; explain works on shapes alone."
                )
        if not any(is_float(x) for group in call.as_written.results for x in group):
            raise ValueError(
                "The function returns no floating-point array, so audit has nothing to compare. "
                "Return the loss or the logits."
            )
        self.call = call
        self.why_forward_only = _why_forward_only(call)
        self.differentiates = not self.why_forward_only
        self._arrays = [x if isinstance(x, jax.Array) else jax.device_put(x) for x in call.arrays]
        self._outcomes: dict[Any, Outcome] = {}
        self._latest: tuple[Policy, Program] | None = None

        probed = self._trace(_without_recompute(policy), probed_matmul)
        self.reference = Reference()
        self._expected = _grouped(probed, self.reference.run(probed.jaxpr, self._inputs(1)))
        self.is_finite = all(np.isfinite(x).all() for group in self._expected for x in group)

    def program(self, policy: Policy) -> Program:
        """Returns the call as traced under `policy`."""
        if self._latest is None or self._latest[0] != policy:
            self._latest = policy, self._trace(_without_recompute(policy))
        return self._latest[1]

    def run(self, policy: Policy, scale: float, *, compiled: bool = False) -> Outcome:
        """Runs under `policy`: op by op while watching for overflows, or else under jit."""
        key = policy, scale, compiled
        if key not in self._outcomes:
            program = self._trace(policy) if compiled else self.program(policy)
            watcher = Watcher(self.reference.overflows)
            if compiled:
                outputs = jax.jit(jaxpr_as_fun(program.jaxpr))(*self._inputs(scale))
            else:
                outputs = watcher.run(program.jaxpr, self._inputs(scale))
            groups = _grouped(program, outputs)
            if self.differentiates:
                error = _error(groups[0], self._expected[0])
                gradient_error = _error(groups[1], self._expected[1], scale)
            else:
                error, gradient_error = max(map(_error, groups, self._expected)), None
            self._outcomes[key] = Outcome(error, gradient_error, watcher.unexpected)
        return self._outcomes[key]

    def _trace(self, policy: Policy, matmul: Any = None) -> Program:
        if self.differentiates:
            return self.call.with_backward(policy, matmul or run_first_step)
        return self.call.forward(policy, matmul)

    def _inputs(self, scale: float) -> list[Any]:
        return [*self._arrays, np.float32(scale)] if self.differentiates else self._arrays


def _without_recompute(policy: Policy) -> Policy:
    """It changes no value, and takes most of the time to trace."""
    return dataclasses.replace(policy, recompute=False)


def _why_forward_only(call: Call) -> str:
    forward = call.as_written
    if forward.has_backward:
        return "the function takes its own gradient"
    if why := call.why_no_backward(forward):
        return why
    if [x.shape for x in forward.results[0]] != [()]:
        return "the function's first result is not a scalar loss"
    return ""


def _grouped(program: Program, outputs: Sequence[Any]) -> list[list[np.ndarray]]:
    remaining = iter(outputs)
    groups = [[next(remaining) for _ in group] for group in program.results]
    floats = [[x for x in group if isinstance(x, float) or is_float(x)] for group in groups]
    return [[_jax.to_numpy(x) for x in group] for group in floats]


def _error(found: Sequence[np.ndarray], expected: Sequence[np.ndarray], scale: float = 1) -> float:
    difference = size = 0.0
    for a, b in zip(found, expected, strict=True):
        a = a.astype(np.result_type(np.float32, b.dtype)) / scale
        masked = np.isinf(b) & (a == b)  # Logits may hold -inf on purpose.
        with np.errstate(invalid="ignore", over="ignore"):
            difference += squared_norm(np.where(masked, 0, a - b))
        size += squared_norm(np.where(masked, 0, b))
    if math.isinf(difference) or (difference and not size):
        return math.inf
    return math.sqrt(difference / (size or 1))
