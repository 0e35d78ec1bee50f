"""Judges what the float32 run measured at one matmul against that matmul's format."""

import dataclasses
import math
from typing import NamedTuple

from autoprec._formats.matmul import Format
from autoprec._reports import fp8
from autoprec._reports.ranges import Magnitudes, limits
from autoprec._reports.reference import Measured

_NOTICEABLE = 0.1  # Losing this share of a gradient's norm counts as an underflow.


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
        scaled_underflow: The same at the recommended loss scale.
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
    values: Range | None
    gradients: Range | None


def describe(measured: Measured, scale: float, recommended: float | None) -> MatmulReport:
    """Returns the figures of one matmul, at a loss scale and at the recommended one."""
    format, place, values = measured.site.format, measured.place, measured.values
    # Attention's scores, for one, are float32 under fp16.
    held = [values["lhs"], values["rhs"]]
    if measured.result_dtype == format.operand_dtype:
        held.append(values["result"])
    narrow = sum(held, Magnitudes())
    # Each tensor of an FP8 matmul has a scale of its own, so pooling them would mislead.
    gradients = list(measured.gradients.values())
    if fp8.scaling(format, "gradients") and "result" in measured.gradients:
        gradients = [measured.gradients["result"]]
    return MatmulReport(
        op=measured.site.op,
        module=place.module,
        source=place.source,
        iteration=place.iteration,
        format=format.name,
        error=_error(measured),
        headroom=limits(format.operand_dtype)[1] / narrow.largest if narrow.largest else math.inf,
        underflow=_lost(measured, scale),
        scaled_underflow=_lost(measured, recommended or scale),
        values=_range(values["lhs"] if fp8.scaling(format, "inputs") else narrow, format, "inputs"),
        gradients=_range(sum(gradients, Magnitudes()), format, "gradients"),
    )


def underflows(measured: Measured, scale: float) -> bool:
    """Returns whether enough is lost to matter. Attention always loses many negligible values."""
    return (_lost(measured, scale, power=2) or 0) > _NOTICEABLE**2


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
    zero, _ = limits(measured.site.format.operand_dtype)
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
