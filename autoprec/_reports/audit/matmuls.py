"""Judges what the float32 run measured at one matmul against that matmul's format."""

import dataclasses
import math
from typing import Any, NamedTuple

from autoprec._formats.matmul import Format
from autoprec._reports.audit import fp8
from autoprec._reports.audit.ranges import Magnitudes, limits
from autoprec._reports.audit.reference import Measured

NOTICEABLE = 0.1  # An error, or a lost share of a gradient's norm, that matters by default.
LITTLE_HEADROOM = 4
WIDEN, SCALE = "widen", "scale"


class Range(NamedTuple):
    """The 1st percentile, median and maximum of some magnitudes, and the format's range.

    The format gives zero below `floor` and overflows above `ceiling`. If `follows_data`, as in
    FP8, a scale moves that range with the maximum.
    """

    low: float
    median: float
    largest: float
    floor: float
    ceiling: float
    follows_data: bool


@dataclasses.dataclass(frozen=True)
class MatmulReport:
    """One matmul, in one iteration of the loops around it.

    Every figure starts from the float32 run's operands, so one bad layer spoils no other's.

    Attributes:
        op: The primitive's name.
        module: The path of its module, or "".
        source: Its `"file:line"`.
        iteration: The index of each loop around it, outermost first.
        format: What it runs in under the policy.
        error: The relative error of its result in that format; inf if it overflows.
        headroom: How many times larger its operands and result could be. Below 1 they overflow.
        underflow: The share of nonzero gradients that become zero at the audited loss scale, in
            whichever of its two operands and its result has most. None without a gradient.
        scaled_underflow: The same at the recommended loss scale, under any policy found.
        lost_norm: The share of that gradient's norm that `underflow` stands for.
        underflow_matters: Whether that loss needs action.
        action: `"widen"` if it needs a wider format, `"scale"` if it needs the recommended loss
            scale, and otherwise "".
        values: The magnitudes of its operands and result (in FP8, its left operand), or None.
        gradients: The magnitudes of their unscaled gradients, or None.
    """

    op: str
    module: str
    source: str
    iteration: tuple[int, ...]
    format: str
    error: float
    headroom: float
    underflow: float | None
    scaled_underflow: float | None
    lost_norm: float | None
    underflow_matters: bool
    action: str
    values: Range | None
    gradients: Range | None

    def rank(self) -> tuple[Any, ...]:
        """Returns a key that sorts the worst matmul first."""
        urgency = (WIDEN, SCALE, "").index(self.action)
        lost = (self.lost_norm or 0) * self.underflow_matters
        return urgency, min(self.headroom, LITTLE_HEADROOM), -max(self.error, lost)


class Judged(NamedTuple):
    """A run's loss scale, and whether the error of its whole gradient is too large."""

    scale: float
    is_off: bool


def describe(
    measured: Measured, audited: Judged, advised: Judged, limit: float, widened: bool
) -> MatmulReport:
    """Returns the figures of one matmul.

    Args:
        measured: What the float32 run saw.
        audited: The run that the user asked for.
        advised: The run at the recommended loss scale, under any policy found.
        limit: The largest relative error that the user accepts.
        widened: Whether that policy widens this matmul.
    """
    format, place, values = measured.probed.format, measured.place, measured.values
    # Attention's scores, for one, are float32 under fp16.
    held = [values["lhs"], values["rhs"]]
    if measured.result_dtype == format.operand_dtype:
        held.append(values["result"])
    narrow = sum(held, Magnitudes())
    # Each tensor of an FP8 matmul has a scale of its own, so pooling them would mislead.
    gradients = list(measured.gradients.values())
    if fp8.scaling(format, "gradients") and "result" in measured.gradients:
        gradients = [measured.gradients["result"]]
    error = _error(measured)
    headroom = limits(format.operand_dtype)[1] / narrow.largest if narrow.largest else math.inf
    needs_range = widened or headroom < 1 or math.isinf(error)
    largest = max((gradient.largest for gradient in gradients), default=0)
    too_large = largest * audited.scale > limits(format.operand_dtype)[1]
    for_underflow = _underflow_action(measured, audited, advised, limit, widened)
    return MatmulReport(
        op=measured.probed.op,
        module=place.module,
        source=place.source,
        iteration=place.iteration,
        format=format.name,
        error=error,
        headroom=headroom,
        underflow=_lost(measured, audited.scale),
        scaled_underflow=0.0 if widened and gradients else _lost(measured, advised.scale),
        lost_norm=_lost_norm(measured, audited.scale) if gradients else None,
        underflow_matters=bool(for_underflow),
        action=WIDEN if needs_range else SCALE if too_large else for_underflow,
        values=_range(values["lhs"] if fp8.scaling(format, "inputs") else narrow, format, "inputs"),
        gradients=_range(sum(gradients, Magnitudes()), format, "gradients"),
    )


def _underflow_action(
    measured: Measured, audited: Judged, advised: Judged, limit: float, widened: bool
) -> str:
    """It goes by the norm that is lost. A softmax always loses many negligible values."""
    lost = _lost_norm(measured, audited.scale)
    if lost <= (min(limit, NOTICEABLE) if audited.is_off else NOTICEABLE):
        return ""
    if _lost_norm(measured, advised.scale) <= lost / 2:
        return SCALE
    return WIDEN if widened or advised.is_off else ""


def _lost_norm(measured: Measured, scale: float) -> float:
    return math.sqrt(_lost(measured, scale, power=2) or 0)


def harm(measured: Measured) -> float:
    """Returns an estimate of the matmul's share in the program's error, to rank layers by."""
    error = _error(measured)
    if "result" not in measured.gradients or math.isinf(error):
        return error**2
    # To first order, independent rounding errors each move the loss by their gradient.
    return measured.squared_error * measured.gradients["result"].rms() ** 2


def _error(measured: Measured) -> float:
    if math.isinf(measured.squared_error):
        return math.inf
    return math.sqrt(measured.squared_error / (measured.squared_result or 1))


def _lost(measured: Measured, scale: float, power: int = 0) -> float | None:
    zero, _ = limits(measured.probed.format.operand_dtype)
    shares = []
    for role, gradient in measured.gradients.items():
        by_fp8 = measured.flushed.total(power) if role == "result" else 0
        lost = max(by_fp8, gradient.total(power, below=zero / scale))
        shares.append(lost / (gradient.total(power) or 1))
    return max(shares, default=None)


def _range(magnitudes: Magnitudes, format: Format, role: str) -> Range | None:
    if not magnitudes.counts.any():
        return None
    cast, largest = fp8.scaling(format, role), magnitudes.largest
    bounds = fp8.window(cast, largest) if cast else limits(format.operand_dtype)
    return Range(magnitudes.quantile(0.01), magnitudes.quantile(0.5), largest, *bounds, bool(cast))
