"""What `explain` returns, and the tables that show it."""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence

from autoprec._passes.loss_head.finding import ESCAPES
from autoprec._policy import safety
from autoprec._reports import render
from autoprec._reports.explain.folding import fold
from autoprec._reports.place import label
from autoprec._reports.render import BAD, GOOD, QUIET, WARN, Phrase

_SHORT_NAMES = {
    "dot_general": "dot",
    "conv_general_dilated": "conv",
    "ragged_dot_general": "ragged_dot",
    "reduce_sum": "sum",
    "integer_pow": "pow",
    "select_n": "where",
}
_MOST_NAMES = 3
_MOST_PLACES = 6


@dataclasses.dataclass(frozen=True)
class OpReport:
    """One floating-point op. Casts and ops that only move data are left out.

    Attributes:
        name: The primitive's name.
        module: The path of its module, or "".
        source: Its `"file:line"`.
        dtype: What it runs in: a dtype such as `"f32"`, or a matmul format such as `"fp8"`.
        flops: Two a multiply-add for a matmul, else one an element, over all iterations of a scan.
        rule: The safety list's rule that decided it, or "" outside autocast.
        reason: Why it got that rule and dtype.
        module_rule: The module rule in force, or "".
        use: The rule by use that changed a matmul, such as `"router"`, or "".
        backward: Whether it runs in the backward pass.
        is_matmul: Whether it is a dot or a convolution.
        is_narrow: Whether its operands have at most 16 bits.
    """

    name: str
    module: str
    source: str
    dtype: str
    flops: int
    rule: str
    reason: str
    module_rule: str
    use: str
    backward: bool
    is_matmul: bool
    is_narrow: bool


@dataclasses.dataclass(frozen=True)
class Hazard:
    """Sensitive maths in 16 bits: a "softmax", "sum", "running total" or other "sensitive op".

    Where a rule by use saw a risk and could not act, the `kind` is the name of that rule.
    """

    kind: str
    name: str
    dtype: str
    module: str
    source: str
    reason: str


@dataclasses.dataclass(frozen=True)
class Remark:
    """A rewrite, a rule or a call, by `name`, and what there is to say of it at one place."""

    name: str
    module: str
    source: str
    reason: str


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation(render.Shown):
    """What a traced program runs in which precision.

    Attributes:
        ops: Each op, in the program's order.
        fallbacks: The narrow matmuls that the policy's format declined, as FP8 does small ones.
        hazards: Sensitive maths that runs in 16 bits.
        hidden: The calls that hold float32 matmuls which autocast cannot reach.
        rewrites: The rewrites that fired, in either pass.
        declined: Those that found their pattern, and left it as written.
        duplicates: Those whose written-out copy runs too.
        saved_bytes: What the forward pass keeps for the backward pass, besides its arguments;
            None if there can be no backward pass.
        notes: What the figures leave out.
    """

    ops: tuple[OpReport, ...]
    fallbacks: tuple[OpReport, ...]
    hazards: tuple[Hazard, ...]
    hidden: tuple[Remark, ...]
    rewrites: tuple[Remark, ...]
    declined: tuple[Remark, ...]
    duplicates: tuple[Remark, ...]
    saved_bytes: int | None
    notes: tuple[str, ...]

    @property
    def matmul_flops(self) -> int:
        """The FLOPs of all dots and convolutions."""
        return sum(op.flops for op in self.ops if op.is_matmul)

    @property
    def wide_matmuls(self) -> tuple[OpReport, ...]:
        """The matmuls whose operands have more than 16 bits, each with its `reason`."""
        return tuple(op for op in self.ops if op.is_matmul and not op.is_narrow)

    @property
    def narrow_share(self) -> float:
        """The share of `matmul_flops` that is narrow, from 0 to 1. It is 0 without matmuls."""
        narrow = sum(op.flops for op in self.ops if op.is_matmul and op.is_narrow)
        return narrow / (self.matmul_flops or 1)

    def _blocks(self) -> list[render.Block]:
        headings = ("Where", "Ops", "Runs in", "FLOPs", "Rule")
        rows = _rows(self.ops, self.hazards)
        total = render.count_text(self.matmul_flops)
        share = f"Narrow matmul FLOPs: {render.percent_text(self.narrow_share)} of {total}"
        unseen = bool(self.hidden)
        outside = [x for x in self.declined if x.reason.startswith(ESCAPES)]
        blocks: list[render.Block] = [
            *_findings("No rewrite {.name}", outside, WARN),
            render.Sheet("What runs in which precision", headings, rows, ["FLOPs"]),
            Phrase(share if self.matmul_flops else f"There are no matmuls{' in sight' * unseen}."),
        ]
        if self.saved_bytes is not None:
            saved = render.bytes_text(self.saved_bytes)
            blocks.append(Phrase(f"Saved for the backward pass: {saved}"))
        by_use = (op for op in self.ops if op.use and op.is_narrow)
        return [
            *blocks,
            *_findings("Rewrite {.name}", self.rewrites, ""),
            *_findings("No rewrite {.name}", (x for x in self.declined if x not in outside), ""),
            *_findings("Duplicate {.name}", self.duplicates, WARN),
            *_findings("Rule {.use}", by_use, ""),
            *_findings("Wide matmul", self.wide_matmuls, WARN),
            *_findings("Hidden matmul ({.name})", self.hidden, WARN),
            *_findings("{.dtype} matmul", self.fallbacks, ""),
            *_findings("{0.dtype} {0.kind} ({0.name})", self.hazards, BAD),
            *(Phrase(note, QUIET) for note in self.notes),
        ]


def _rows(ops: Sequence[OpReport], hazards: Sequence[Hazard]) -> list[list[Phrase]]:
    """Returns a row for the matmuls and one for the other ops of each module, in each dtype."""
    flagged = {(label(h.module, h.source), h.name, h.dtype) for h in hazards}
    places: dict[str, dict[tuple[bool, str], list[OpReport]]] = defaultdict(dict)
    for op in ops:
        key = not op.is_matmul, op.dtype
        places[label(op.module, op.source)].setdefault(key, []).append(op)
    contents = {
        where: [(key, _names(group), _rules(group)) for key, group in sorted(groups.items())]
        for where, groups in places.items()
    }
    rows = []
    for title, members in fold(contents).items():
        for i, (key, names, rules) in enumerate(contents[members[0]]):
            group = [op for where in members for op in places[where][key]]
            flops = render.count_text(sum(op.flops for op in group))
            if group[0].is_matmul:
                figures = Phrase(key[1], GOOD if group[0].is_narrow else WARN), Phrase(flops)
            else:
                is_flagged = any((members[0], op.name, op.dtype) in flagged for op in group)
                figures = Phrase(key[1], BAD if is_flagged else ""), Phrase(flops, QUIET)
            rows.append([Phrase("" if i else title), Phrase(names), *figures, Phrase(rules)])
    return rows


def _names(ops: Sequence[OpReport]) -> str:
    """Names the sensitive ops first, since those are the ones that people look for."""
    ordered = sorted(ops, key=lambda op: (op.name != "exp", safety.lookup(op.name).rule != "full"))
    return _some(list(dict.fromkeys(_SHORT_NAMES.get(op.name, op.name) for op in ordered)), " ")


def _rules(ops: Sequence[OpReport]) -> str:
    """A module rule outranks the safety list, whose `keep` is worth a mention only by itself."""
    if origins := sorted({op.module_rule for op in ops} - {""}):
        return "rule for " + ", ".join(origins)
    rules = {op.use or op.rule or "as written" for op in ops}
    return ", ".join(sorted(rules - {"keep"} or rules, reverse=True))


def _findings(
    template: str, items: Iterable[OpReport | Hazard | Remark], tone: str
) -> list[Phrase]:
    """Returns one line for each finding and reason, with the places that have it."""
    found: dict[tuple[str, str], dict[str, dict[str, None]]] = defaultdict(dict)
    for item in items:
        by_source = found[template.format(item), item.reason]
        by_source.setdefault(os.path.basename(item.source), {})[item.module] = None
    lines = []
    for (what, reason), sources in found.items():
        places = [
            f"{title} ({source})" if title else source
            for source, modules in sources.items()
            for title in fold(modules)
        ]
        lines.append(Phrase(f"{what} in {_some(places, ', ', _MOST_PLACES)}: {reason}", tone))
    return lines


def _some(names: Sequence[str], separator: str, most: int = _MOST_NAMES) -> str:
    more = f" +{len(names) - most}" if len(names) > most else ""
    return separator.join(names[:most]) + more
