"""Finds the ops that turn finite numbers into inf or NaN."""

import dataclasses
from collections.abc import Collection
from typing import Any

import numpy as np

from autoprec import _jax
from autoprec._jax import Eqn, is_inexact
from autoprec._policy import safety
from autoprec._reports.audit.clock import Clock
from autoprec._reports.audit.interpreter import Interpreter
from autoprec._reports.place import Place
from autoprec._reports.render import dtype_name
from autoprec._reports.visits import is_short_float, unwrapped

_ELEMENTWISE = (safety.POINTWISE, safety.SUM, safety.LINEAR, safety.CAST)


@dataclasses.dataclass(frozen=True)
class Overflow:
    """An op whose result is inf or NaN although its operands were finite.

    Attributes:
        op: The primitive's name. `"convert_element_type"` is a cast.
        dtype: The dtype of its result, such as `"fp16"`.
        module: The path of its module, or "".
        source: Its `"file:line"`.
        iteration: The index of each loop around it, outermost first.
        backward: Whether it belongs to the backward pass.
        in_float32: Whether it also happens in float32, so that precision is not the cause.
    """

    op: str
    dtype: str
    module: str
    source: str
    iteration: tuple[int, ...]
    backward: bool
    in_float32: bool = False


class Watcher(Interpreter):
    """Records every overflow, until it meets one that is not among `expected`.

    Sound programs make infinities too, as when they take the log of a masked probability. The
    float32 run shows which ones those are.
    """

    def __init__(self, clock: Clock, expected: Collection[Overflow] | None = None) -> None:
        self._clock = clock
        self.overflows: list[Overflow] = []
        self.unexpected: Overflow | None = None
        self._expected = None if expected is None else {_identity(o) for o in expected}

    def apply(self, eqn: Eqn, place: Place, args: list[Any]) -> list[Any]:
        self._clock.tick()
        results = self.compute(eqn, place, args)
        if self.unexpected or not (bad := _spoilt_result(eqn.primitive.name, args, results)):
            return results
        name, dtype = unwrapped(eqn).primitive.name, dtype_name(bad[0].dtype)
        found = Overflow(name, dtype, place.module, place.source, place.iteration, place.backward)
        self.overflows.append(found)
        # The backward pass and rewrites repeat float32 ops, which the float32 run knows only once.
        repeated = (place.recomputed or place.is_replaced) and not is_short_float(bad[0])
        if self._expected is not None and _identity(found) not in self._expected and not repeated:
            self.unexpected = found
        return results

    def compute(self, eqn: Eqn, place: Place, args: list[Any]) -> list[Any]:
        """Returns the results that `apply` then checks."""
        return super().apply(eqn, place, args)


def _identity(overflow: Overflow) -> Overflow:
    return dataclasses.replace(overflow, dtype="")


def _spoilt_result(name: str, args: list[Any], results: list[Any]) -> list[Any]:
    kind = safety.lookup(name).kind
    inputs = [x for x in args if isinstance(x, float) or is_inexact(x)]
    if kind in (safety.MOVE, safety.REPEAT) or not args or name == "select_n":
        return []
    for result in filter(is_inexact, results):
        finite = np.isfinite(values := _jax.to_numpy(result))
        if finite.all():
            continue
        operands = [_jax.to_numpy(x) for x in inputs]
        if kind in _ELEMENTWISE:
            # One operand may be a mask of -inf, which must not hide an overflow beside it.
            for operand in operands:
                finite = finite | ~np.isfinite(_aligned(operand, values))
            fresh = not finite.all()
        else:
            fresh = all(np.isfinite(operand).all() for operand in operands)
        if fresh or (np.isnan(values).any() and not any(np.isnan(x).any() for x in operands)):
            return [result]
    return []


def _aligned(operand: np.ndarray, result: np.ndarray) -> np.ndarray:
    """Under shard_map a scalar has one value a device, and the devices come first."""
    return operand.reshape(operand.shape + (1,) * (result.ndim - operand.ndim))
