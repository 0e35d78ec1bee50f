"""What `audit` returns, and the text that shows it."""

import dataclasses
import itertools
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from autoprec._policy.policy import Policy
from autoprec._reports import render
from autoprec._reports.audit.matmuls import LITTLE_HEADROOM, NOTICEABLE, SCALE, WIDEN, MatmulReport
from autoprec._reports.audit.plot import plot_ranges
from autoprec._reports.audit.source import policy_source
from autoprec._reports.audit.watch import Overflow
from autoprec._reports.place import label
from autoprec._reports.render import BAD, GOOD, QUIET, WARN, Phrase, percent_text, scale_text

_LONG_LOOP = 48  # A loop longer than this runs over time, not over layers.
_MOST_ROWS = 10
_MUCH_UNDERFLOW = 0.05


@dataclasses.dataclass(frozen=True)
class Finding:
    """One thing that an audit saw: an "overflow", "underflow", "headroom" or "error"."""

    kind: str
    text: str
    needs_action: bool


@dataclasses.dataclass(frozen=True, repr=False)
class Audit(render.Shown):
    """How a run under a policy compares with float32.

    Attributes:
        audited_policy: The policy of that run.
        loss_scale: The loss scale of that run.
        error: The relative error of the result, in the Euclidean norm; inf if it is not finite.
        gradient_error: The same for the gradient, or None if none was taken.
        absolute_error: The largest error of any one number that the function returns.
        overflow: The first op that makes inf or NaN, or None.
        underflow: The first matmul of the backward pass that loses a tenth of a gradient's norm
            to zero, or None.
        matmuls: Each matmul's figures, in the program's order.
        recommended_scale: The largest power of two that keeps fp16 gradients a factor of four
            below overflow, under `policy` if there is one. It is 1 if none is in fp16, and None
            if no gradient was taken.
        scaled_gradient_error: The error of the gradient at that scale, under that policy.
        tolerance: The bound on the relative errors that was asked for, if any.
        absolute_tolerance: The same for the absolute error.
        policy: A policy that met them in a compiled run; None if none was asked for or found.
        policy_error: The larger of that run's two relative errors.
        policy_absolute_error: Its absolute error.
        policy_scale: Its loss scale: the one that was passed, or else `recommended_scale`.
        timed_out: Whether the time budget ended the search.
        notes: What else to know.
    """

    audited_policy: Policy
    loss_scale: float
    error: float
    gradient_error: float | None
    absolute_error: float
    overflow: Overflow | None
    underflow: MatmulReport | None
    matmuls: tuple[MatmulReport, ...]
    recommended_scale: float | None
    scaled_gradient_error: float | None
    tolerance: float | None
    absolute_tolerance: float | None
    policy: Policy | None
    policy_error: float | None
    policy_absolute_error: float | None
    policy_scale: float
    timed_out: bool
    notes: tuple[str, ...] = ()

    @property
    def findings(self) -> tuple[Finding, ...]:
        """What the audit saw, with what needs action first."""
        found = (*self._overflows(), *self._underflows(), self._errors())
        return tuple(sorted(found, key=lambda finding: not finding.needs_action))

    @property
    def needs_action(self) -> bool:
        """Whether the policy or the loss scale must change."""
        return self.findings[0].needs_action or self.policy not in (None, self.audited_policy)

    def table(self) -> render.Sheet:
        """Returns a table of every matmul, in the program's order, to print or to display."""
        return self._table("Each matmul against float32", self.matmuls)

    def plot(self) -> Any:
        """Returns a matplotlib figure of each matmul's values and gradients against its format."""
        return plot_ranges(_shown(self.matmuls), self.loss_scale, self._better_scale)

    @property
    def _limit(self) -> float:
        return self.tolerance or NOTICEABLE

    @property
    def _better_scale(self) -> float | None:
        """The recommended scale, if it differs and a run at that scale was finite."""
        helps = self.scaled_gradient_error not in (None, math.inf)
        return (
            self.recommended_scale if helps and self.recommended_scale != self.loss_scale else None
        )

    def _blocks(self) -> Iterator[render.Block]:
        if self.needs_action:
            yield Phrase(f"{self.audited_policy!r} needs action: {self._remedy()}.", BAD)
        else:
            yield Phrase(f"{self.audited_policy!r} needs no action.", GOOD)
        for finding in self.findings:
            lead, tone = ("Needs action", BAD) if finding.needs_action else ("Harmless", "")
            yield Phrase(f"- {lead}: {finding.text}", tone)
        if scale := self._better_scale:
            error = f"at which the gradient's error is {self.scaled_gradient_error:.2g}"
            yield Phrase(f"Recommended loss scale: {scale_text(scale)}, {error}")
        if worst := sorted(_shown(self.matmuls), key=MatmulReport.rank)[:_MOST_ROWS]:
            some = f"The worst {len(worst)} of {len(self.matmuls)} matmuls; report.table() has all"
            yield self._table(
                some if len(worst) < len(self.matmuls) else "Worst matmul first", worst
            )
        yield from (Phrase(note, QUIET) for note in self.notes)
        yield from self._search_result()

    def _remedy(self) -> str:
        scale = self._better_scale and f"a loss scale of {scale_text(self._better_scale)}"
        if self.overflow and self.overflow.in_float32:
            return "mend the function or its data, since float32 fails too"
        if self.policy not in (None, self.audited_policy):
            return "use the policy below" + (f", with {scale}" if scale else "")
        if self.policy is None and (self.tolerance or self.absolute_tolerance):
            return "see why no policy passes, below"
        forward_fails = self.error > self._limit or (self.overflow and not self.overflow.backward)
        suffices = not forward_fails and (self.scaled_gradient_error or 0) <= self._limit
        if scale and (self.policy or suffices):
            return f"use {scale}"
        if self.policy:
            return "it passes under jit, but has nothing to spare"
        return "pass tolerance=0.01, say, to find the layers to widen"

    def _overflows(self) -> Iterator[Finding]:
        if found := self.overflow:
            op = "the cast" if found.op == "convert_element_type" else found.op
            direction = "backward" if found.backward else "forward"
            what = "inf or NaN, in float32 too," if found.in_float32 else f"{found.dtype} overflow"
            text = f"the first {what} is {op} in {_where(found)}, in the {direction} pass."
            if (count := sum(matmul.headroom < 1 for matmul in self.matmuls)) > 1:
                text += f" In all, {count} matmuls overflow."
            yield Finding("overflow", text, True)
        near = [m for m in self.matmuls if m.headroom < LITTLE_HEADROOM and m.action != WIDEN]
        if tightest := min(near, key=lambda matmul: matmul.headroom, default=None):
            text = f"{_where(tightest)} fits, but values {tightest.headroom:.2g}x larger would not."
            yield Finding("headroom", text, False)

    def _underflows(self) -> Iterator[Finding]:
        """Yields the worst underflow that needs action, and the most alarming one that doesn't."""
        for needs_action in (True, False):
            lossy = [m for m in self.matmuls if m.underflow and m.underflow_matters == needs_action]
            if not lossy:
                continue
            worst = max(lossy, key=lambda m: (m.lost_norm if needs_action else m.underflow) or 0)
            share, norm = worst.underflow or 0, percent_text(worst.lost_norm or 0)
            text = f"{percent_text(share)} of the gradients of {_where(worst)} underflow"
            if needs_action:
                more = f" In all, {len(lossy)} matmuls lose too much." if lossy[1:] else ""
                yield Finding("underflow", f"{text}, with {norm} of their norm.{more}", True)
            elif (worst.lost_norm or 0) > NOTICEABLE:
                why = f"with {norm} of their norm, but the whole gradient is within {self._limit:g}"
                yield Finding("underflow", f"{text}, {why}.", False)
            elif share > _MUCH_UNDERFLOW:
                yield Finding("underflow", f"{text}, but with only {norm} of their norm.", False)

    def _errors(self) -> Finding:
        text = f"the relative error is {self.error:.2g} in the result"
        if self.gradient_error is not None:
            text += f" and {self.gradient_error:.2g} in the gradient"
            text += f" at loss scale {scale_text(self.loss_scale)}" * (self.loss_scale != 1)
        is_off = max(self.error, self.gradient_error or 0) > self._limit
        is_off |= self.absolute_error > (self.absolute_tolerance or math.inf)
        return Finding(
            "error", f"{text}; the largest absolute error is {self.absolute_error:.2g}.", is_off
        )

    def _table(self, title: str, matmuls: Sequence[MatmulReport]) -> render.Sheet:
        scaled = f"at {scale_text(self._better_scale or 1)}"
        has_gradients = any(matmul.underflow is not None for matmul in self.matmuls)
        columns = dict.fromkeys(["Matmul", "Line", "Format", "Error", "Headroom"], True)
        columns["Format"] = {m.format for m in self.matmuls} != {self.audited_policy.compute}
        columns |= {"Underflow": has_gradients, scaled: bool(self._better_scale), "Action": True}
        rows = [list(itertools.compress(_row(matmul), columns.values())) for matmul in matmuls]
        headings = [heading for heading, is_shown in columns.items() if is_shown]
        return render.Sheet(title, headings, rows, ["Error", "Headroom", "Underflow", scaled])

    def _search_result(self) -> Iterator[render.Block]:
        bounds = [f"{self.tolerance:g}"] if self.tolerance else []
        bounds += [f"an absolute {self.absolute_tolerance:g}"] if self.absolute_tolerance else []
        within = " and ".join(bounds)
        if self.timed_out:
            yield Phrase("The search ran out of time. A longer one may widen fewer layers.", WARN)
        if self.policy is not None:
            run = f"with a measured error of {self.policy_error:.2g}"
            if self.absolute_tolerance:
                run += f" and an absolute one of {self.policy_absolute_error:.2g}"
            if self.policy_scale != 1:
                run += f" at loss scale {scale_text(self.policy_scale)}"
            if self.policy == self.audited_policy:
                yield Phrase(f"The policy is within {within} as it is, {run}.", GOOD)
            else:
                yield Phrase(f"Within {within}, {run}:")
                yield render.Code(f"policy = {policy_source(self.policy)}")
        elif bounds:
            yield Phrase(
                f"No policy is within {within}, even with every layer in float32. Look for 16-bit "
                "arguments, casts or inner autocast blocks with autoprec.explain.",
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
        worst[key] = min(worst.get(key, matmul), matmul, key=MatmulReport.rank)
    return list(worst.values())


def _row(matmul: MatmulReport) -> list[Phrase]:
    headroom = matmul.headroom
    times = (
        ">1e6" if headroom > 1e6 else f"{headroom:,.0f}" if headroom >= 10 else f"{headroom:.2g}"
    )
    before, after = (
        "" if share is None else percent_text(share)
        for share in (matmul.underflow, matmul.scaled_underflow)
    )
    return [
        Phrase(label(matmul.module or matmul.op, "", matmul.iteration)),
        Phrase(os.path.basename(matmul.source), QUIET),
        Phrase(matmul.format),
        Phrase(f"{matmul.error:.1e}", BAD if matmul.error > NOTICEABLE else ""),
        Phrase(f"{times}x", BAD if headroom < 1 else WARN if headroom < LITTLE_HEADROOM else ""),
        Phrase(before, BAD if matmul.underflow_matters else ""),
        Phrase(after),
        Phrase(matmul.action or "none", {WIDEN: BAD, SCALE: WARN, "": QUIET}[matmul.action]),
    ]


def _where(found: Overflow | MatmulReport) -> str:
    source = found.source.removeprefix(os.getcwd() + os.sep)
    loop = f", iteration {', '.join(map(str, found.iteration))}" if found.iteration else ""
    return f"{found.module}{loop} ({source})" if found.module else f"{source}{loop}"
