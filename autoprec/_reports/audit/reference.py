"""Runs a probed program in true float32, and measures each matmul on the way."""

import dataclasses
import math
from collections import defaultdict
from typing import Any

import jax
import numpy as np

from autoprec import _jax
from autoprec._cast.trees import widen
from autoprec._cast.values import cast
from autoprec._jax import Array, Eqn, Params
from autoprec._policy import safety
from autoprec._policy.dtypes import BF16, F32, FP16
from autoprec._reports.audit import fp8
from autoprec._reports.audit.clock import Clock
from autoprec._reports.audit.probe import Probed, probe_p
from autoprec._reports.audit.ranges import Magnitudes
from autoprec._reports.audit.watch import Watcher
from autoprec._reports.place import Place
from autoprec._reports.visits import is_matmul


@dataclasses.dataclass
class Measured:
    """What the probes of one matmul saw, in one iteration of the loops around it."""

    probed: Probed
    place: Place
    values: dict[str, Magnitudes] = dataclasses.field(
        default_factory=lambda: defaultdict(Magnitudes)
    )
    gradients: dict[str, Magnitudes] = dataclasses.field(
        default_factory=lambda: defaultdict(Magnitudes)
    )
    flushed: Magnitudes = dataclasses.field(default_factory=Magnitudes)  # By an FP8 cast.
    result_dtype: Any = F32
    squared_result: float = 0.0
    squared_error: float = 0.0


class Reference(Watcher):
    """Holds every 16-bit value in float32 instead, and runs matmuls at the highest precision.

    Attributes:
        matmuls: The measurements, in the order of the forward pass.
        backward_order: Those with gradients, in the order that the backward pass reached them.
        fp16_gradients: By module, the largest magnitude that the backward pass holds in fp16.
    """

    def __init__(self, clock: Clock) -> None:
        super().__init__(clock)
        self.matmuls: dict[Any, Measured] = {}
        self.backward_order: dict[Any, Measured] = {}
        self.fp16_gradients: dict[tuple[str, ...], float] = defaultdict(float)

    def apply(self, eqn: Eqn, place: Place, args: list[Any]) -> list[Any]:
        if eqn.primitive is probe_p:
            self._measure(place, args, **eqn.params)
            return args[:1]
        if place.as_written:  # Its overflows are the policy's, not the program's.
            return _as_declared(eqn, args)
        return super().apply(eqn, place, args)

    def compute(self, eqn: Eqn, place: Place, args: list[Any]) -> list[Any]:
        results = _widened(eqn, args)
        if place.backward and not place.recomputed and _computes(eqn):
            for var, result in zip(eqn.outvars, results, strict=True):
                if getattr(var.aval, "dtype", None) == FP16:
                    self._note_fp16_gradient(place, result)
        return results

    def _measure(
        self,
        place: Place,
        args: list[Any],
        *,
        probed: Probed,
        role: str,
        gradient: bool,
        **more: Any,
    ) -> None:
        key = probed, place.path, place.iteration
        if gradient and place.backward:
            self._note_gradient(key, Measured(probed, place), role, args[0])
        elif not gradient and role == "result" and not (place.recomputed and key in self.matmuls):
            measured = self.matmuls.setdefault(key, Measured(probed, place))
            result, lhs, rhs, error = args
            for name, value in {"lhs": lhs, "rhs": rhs, "result": result}.items():
                measured.values[name].add(value)
            measured.result_dtype = more["dtype"]
            measured.squared_result += squared_norm(result)
            measured.squared_error += squared_norm(error)
            if place.backward and not place.recomputed:  # It belongs to a derivative rule.
                self._note_gradient(key, measured, role, result)

    def _note_gradient(self, key: Any, blank: Measured, role: str, gradient: Any) -> None:
        measured = self.backward_order[key] = self.matmuls.setdefault(key, blank)
        measured.gradients[role].add(gradient)
        if role == "result" and (scaled := fp8.scaling(measured.probed.format, "gradients")):
            measured.flushed.add(fp8.flushed(_jax.to_numpy(gradient), scaled))
        if measured.probed.format.operand_dtype == FP16:
            self._note_fp16_gradient(measured.place, gradient)

    def _note_fp16_gradient(self, place: Place, gradient: Any) -> None:
        values = np.abs(_jax.to_numpy(gradient))
        largest = float(values.max(initial=0, where=np.isfinite(values)))
        self.fp16_gradients[place.path] = max(self.fp16_gradients[place.path], largest)


def squared_norm(array: Array) -> float:
    """Returns the sum of squares in float64, or inf if anything is not finite."""
    values = _jax.to_numpy(array).ravel()
    total = 0.0
    for start in range(0, values.size, 2**20):  # A float64 copy of a large array is a burden.
        part = np.abs(values[start : start + 2**20]).astype(np.float64)
        total += float(np.square(part).sum())
    return math.inf if math.isnan(total) else total


def _widened(eqn: Eqn, args: list[Any]) -> list[Any]:
    name = eqn.primitive.name
    if name == "reduce_precision":
        return args
    keeps = safety.lookup(name).rule == safety.KEEP and not safety.has(eqn, safety.ANY_DTYPE)
    # A scatter's combiner, for one, is traced for the declared dtype.
    if keeps or _jax.bodies(eqn):
        return _as_declared(eqn, args)
    params: Params = {key: F32 for key, value in eqn.params.items() if _is_16_bit(value)}
    if is_matmul(eqn):
        params["precision"] = (jax.lax.Precision.HIGHEST,) * 2
    return _jax.bind(eqn, widen(args), **params)


def _as_declared(eqn: Eqn, args: list[Any]) -> list[Any]:
    dtypes = [_jax.dtype_of(var.aval) for var in eqn.invars]
    args = [cast(x, t) if _is_16_bit(t) else x for x, t in zip(args, dtypes, strict=True)]
    return _jax.bind(eqn, args)


def _computes(eqn: Eqn) -> bool:
    """The backward pass also transposes saved activations, which no loss scale multiplies."""
    return safety.kind_of(eqn) not in (safety.MOVE, safety.REPEAT)


def _is_16_bit(value: Any) -> bool:
    return isinstance(value, np.dtype) and value in (BF16, FP16)
