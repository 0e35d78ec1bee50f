"""What `audit` returns, and the text that shows it."""

import dataclasses
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from autoprec._policy.policy import Policy
from autoprec._reports import render
from autoprec._reports.matmuls import MatmulReport
from autoprec._reports.place import label
from autoprec._reports.plot import plot_ranges
from autoprec._reports.render import BAD, GOOD, QUIET, WARN, Span
from autoprec._reports.source import policy_source
from autoprec._reports.watch import Overflow

_LONG_LOOP = 48  # A loop longer than this runs over time, not over layers.


@dataclasses.dataclass(frozen=True, repr=False)
class Audit(render.Shown):
    """How a run under a policy compares with float32. Errors are relative, in Euclidean norm.

    Attributes:
        audited_policy: The policy of that run.
        loss_scale: The loss scale of that run.
        error: The error of the function's result; inf if it is not finite.
        gradient_error: The error of the gradient, or None if none was taken.
        overflow: The first op that makes inf or NaN, or None.
        underflow: The first matmul of the backward pass that loses a tenth of a gradient's norm
            to zero, or None.
        matmuls: Each matmul's figures, in the program's order.
        recommended_scale: The largest power of two that keeps fp16 gradients a factor of four
            below overflow; 1 if none is in fp16, and None if no gradient was taken.
        scaled_gradient_error: The error of the gradient in a run at that scale.
        notes: What else to know.
        tolerance: The tolerance that was asked for, if any.
        policy: A policy that met it in a compiled run; None if none was asked for or found.
        policy_error: The larger of that run's two errors.
        policy_scale: The loss scale of that run.
    """

    audited_policy: Policy
    loss_scale: float
    error: float
    gradient_error: float | None
    overflow: Overflow | None
    underflow: MatmulReport | None
    matmuls: tuple[MatmulReport, ...]
    recommended_scale: float | None
    scaled_gradient_error: float | None
    notes: tuple[str, ...]
    tolerance: float | None = None
    policy: Policy | None = None
    policy_error: float | None = None
    policy_scale: float = 1.0

    def plot(self) -> Any:
        """Returns a matplotlib figure of each matmul's values and gradients against its format."""
        return plot_ranges(_shown(self.matmuls), self.loss_scale, self.recommended_scale)

    def _blocks(self) -> list[render.Block]:
        table = [self._table()] if self.matmuls else []
        return [*table, *self._verdict(), *(Span(n, QUIET) for n in self.notes), *self._advice()]

    def _table(self) -> render.Table:
        numeric = ["Error", "Headroom"]
        if any(matmul.underflow is not None for matmul in self.matmuls):
            numeric.append("Underflow")
            if self.recommended_scale not in (None, self.loss_scale):
                numeric.append(f"at {render.scale_text(self.recommended_scale or 1)}")
        headings = ["Matmul", "Line", "Format", *numeric]
        rows = [_row(matmul)[: len(headings)] for matmul in _shown(self.matmuls)]
        return render.Table(f"{self.audited_policy!r} against float32", headings, rows, numeric)

    def _verdict(self) -> Iterator[Span]:
        errors = f"Relative error: {self.error:.2g} in the result"
        if self.gradient_error is not None:
            scale = render.scale_text(self.loss_scale)
            errors += f", {self.gradient_error:.2g} in the gradient at loss scale {scale}"
        yield Span(errors)
        if found := self.overflow:
            op = "the cast" if found.op == "convert_element_type" else found.op
            direction = "backward" if found.backward else "forward"
            what = "inf or NaN, in float32 too" if found.in_float32 else f"{found.dtype} overflow"
            yield Span(f"First {what}: {op} in {_where(found)}, in the {direction} pass", BAD)
        else:
            yield Span("No op overflows.", GOOD if math.isfinite(self.error) else "")
        if lossy := self.underflow:
            share = render.percent_text(lossy.underflow or 0)
            yield Span(f"First underflow: {share} of the gradients of {_where(lossy)}", BAD)

    def _advice(self) -> Iterator[render.Block]:
        if self.recommended_scale not in (None, 1):
            text = f"Recommended loss scale: {render.scale_text(self.recommended_scale or 1)}"
            if math.isfinite(self.scaled_gradient_error or math.inf):
                text += f", at which the gradient's error is {self.scaled_gradient_error:.2g}"
            yield Span(text)
        if self.policy is not None:
            run = f"with a measured error of {self.policy_error:.2g}"
            if self.policy_scale != 1:
                run += f" at loss scale {render.scale_text(self.policy_scale)}"
            if self.policy == self.audited_policy:
                yield Span(f"The policy is within {self.tolerance:g} as it is, {run}.", GOOD)
            else:
                yield Span(f"Within {self.tolerance:g}, {run}:")
                yield render.Code(f"policy = {policy_source(self.policy)}")
        elif self.tolerance is not None:
            yield Span(
                f"No policy is within {self.tolerance:g}, even with every layer in float32. Look "
                "for 16-bit arguments, casts or inner autocast blocks with autoprec.explain.",
                BAD,
            )


def _shown(matmuls: Sequence[MatmulReport]) -> list[MatmulReport]:
    """Returns the matmuls with each long loop reduced to its worst iteration."""
    loops = defaultdict(set)
    for matmul in matmuls:
        loops[matmul.module, matmul.source].add(matmul.iteration)
    worst: dict[Any, MatmulReport] = {}
    for i, matmul in enumerate(matmuls):
        place = matmul.module, matmul.source
        key = place if len(loops[place]) > _LONG_LOOP else i
        worst[key] = min(worst.get(key, matmul), matmul, key=lambda m: m.headroom)
    return list(worst.values())


def _row(matmul: MatmulReport) -> list[Span]:
    headroom = matmul.headroom
    return [
        Span(label(matmul.module or matmul.op, "", matmul.iteration)),
        Span(os.path.basename(matmul.source), QUIET),
        Span(matmul.format),
        Span(f"{matmul.error:.1e}", BAD if matmul.error > 0.1 else ""),
        Span(
            ">1e6x"
            if headroom > 1e6
            else f"{headroom:,.0f}x"
            if headroom >= 10
            else f"{headroom:.2g}x",
            BAD if headroom < 1 else WARN if headroom < 4 else "",
        ),
        *map(_share, (matmul.underflow, matmul.scaled_underflow)),
    ]


def _share(share: float | None) -> Span:
    if share is None:
        return Span("")
    return Span(render.percent_text(share), BAD if share > 0.5 else WARN if share > 0.05 else "")


def _where(found: Overflow | MatmulReport) -> str:
    source = found.source.removeprefix(os.getcwd() + os.sep)
    loop = f", iteration {', '.join(map(str, found.iteration))}" if found.iteration else ""
    return f"{found.module}{loop} ({source})" if found.module else f"{source}{loop}"
