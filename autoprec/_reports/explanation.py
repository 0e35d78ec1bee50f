"""What `explain` returns, and the tables that show it."""

import dataclasses
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from autoprec._reports import render
from autoprec._reports.place import label
from autoprec._reports.render import BAD, GOOD, QUIET, WARN, Span

_NUMBERED = re.compile(r"(.*?\D)(\d+)(/.*|)")
_SHORT_NAMES = {
    "dot_general": "dot",
    "conv_general_dilated": "conv",
    "ragged_dot_general": "ragged_dot",
}
_MOST_NAMES = 4


@dataclasses.dataclass(frozen=True)
class Op:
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
    backward: bool
    is_matmul: bool
    is_narrow: bool


@dataclasses.dataclass(frozen=True)
class Hazard:
    """Sensitive maths in 16 bits: a "softmax", "sum", "running total" or other "sensitive op"."""

    kind: str
    name: str
    dtype: str
    module: str
    source: str
    reason: str


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation(render.Shown):
    """What a traced program runs in which precision.

    Attributes:
        ops: Each op, in the program's order.
        hazards: Sensitive maths that runs in 16 bits.
        saved_bytes: What the forward pass keeps for the backward pass, besides its arguments;
            None if there can be no backward pass.
        notes: What the figures leave out.
    """

    ops: tuple[Op, ...]
    hazards: tuple[Hazard, ...]
    saved_bytes: int | None
    notes: tuple[str, ...]

    @property
    def matmul_flops(self) -> int:
        """The FLOPs of all dots and convolutions."""
        return sum(op.flops for op in self.ops if op.is_matmul)

    @property
    def wide_matmuls(self) -> tuple[Op, ...]:
        """The matmuls whose operands have more than 16 bits, each with its `reason`."""
        return tuple(op for op in self.ops if op.is_matmul and not op.is_narrow)

    @property
    def narrow_share(self) -> float:
        """The share of `matmul_flops` that is narrow, from 0 to 1. It is 0 without matmuls."""
        narrow = sum(op.flops for op in self.ops if op.is_matmul and op.is_narrow)
        return narrow / (self.matmul_flops or 1)

    def _blocks(self) -> list[render.Block]:
        headings = ("Where", "Ops", "Runs in", "FLOPs", "Rule")
        blocks: list[render.Block] = [
            render.Table("What runs in which precision", headings, _rows(self.ops), ["FLOPs"])
        ]
        if self.matmul_flops:
            share, total = (
                render.percent_text(self.narrow_share),
                render.count_text(self.matmul_flops),
            )
            blocks.append(Span(f"Narrow matmul FLOPs: {share} of {total}"))
        else:
            blocks.append(Span("There are no matmuls."))
        if self.saved_bytes is not None:
            blocks.append(
                Span(f"Saved for the backward pass: {render.bytes_text(self.saved_bytes)}")
            )
        blocks += _findings(
            ("Wide matmul in {}: " + op.reason.replace("{", "{{").replace("}", "}}"), op, WARN)
            for op in self.wide_matmuls
        )
        blocks += _findings(
            (f"{h.dtype} {h.kind} ({h.name}) in {{}}: {h.reason}", h, BAD) for h in self.hazards
        )
        return [*blocks, *(Span(note, QUIET) for note in self.notes)]


def _rows(ops: Sequence[Op]) -> list[list[Span]]:
    """Returns a row for each dtype and rule of each module, with equal layers folded into one."""
    places: dict[str, dict[tuple[bool, bool, str], list[Op]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for op in ops:
        places[label(op.module, op.source)][op.is_matmul, op.is_narrow, op.dtype].append(op)
    shapes = {
        where: [(key, _names(group), _rules(group)) for key, group in sorted(groups.items())]
        for where, groups in places.items()
    }
    rows = []
    for title, members in _fold(shapes).items():
        for i, (key, names, rules) in enumerate(reversed(shapes[members[0]])):
            is_matmul, is_narrow, dtype = key
            flops = sum(op.flops for where in members for op in places[where][key])
            tone = GOOD if is_narrow else WARN if is_matmul else ""
            cells = "" if i else title, names, dtype, render.count_text(flops), rules
            rows.append(list(map(Span, cells, ("", "", tone, "" if is_matmul else QUIET, ""))))
    return rows


def _fold(shapes: dict[str, object]) -> dict[str, list[str]]:
    """Gives consecutive layers such as block_0/mlp and block_1/mlp one title, if they are alike."""
    numbers: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for where, shape in shapes.items():
        if ".py:" not in where and (parts := _NUMBERED.fullmatch(where)):
            numbers[parts[1], parts[3], repr(shape)].append(parts[2])
    titles = {}
    for (before, after, _), found in numbers.items():
        ordered = enumerate(sorted(found, key=int))
        for _, pairs in itertools.groupby(ordered, lambda pair: int(pair[1]) - pair[0]):
            run = [number for _, number in pairs]
            for number in run if len(run) > 2 else ():
                titles[before + number + after] = f"{before}{{{run[0]}..{run[-1]}}}{after}"
    folded = defaultdict(list)
    for where in shapes:
        folded[titles.get(where, where)].append(where)
    return folded


def _names(ops: Sequence[Op]) -> str:
    """Names the sensitive ops first, since those are the ones that people look for."""
    ordered = sorted(ops, key=lambda op: (op.name != "exp", op.rule != "full"))
    names = list(dict.fromkeys(_SHORT_NAMES.get(op.name, op.name) for op in ordered))
    more = f" +{len(names) - _MOST_NAMES}" if len(names) > _MOST_NAMES else ""
    return " ".join(names[:_MOST_NAMES]) + more


def _rules(ops: Sequence[Op]) -> str:
    rules = ", ".join(sorted({op.rule or "as written" for op in ops}))
    origins = ", ".join(sorted({op.module_rule for op in ops} - {""}))
    return f"{rules}; {origins}" if origins else rules


def _findings(items: Iterable[tuple[str, Op | Hazard, str]]) -> list[Span]:
    """Returns one line for each finding, naming every module that has it on one source line."""
    places: dict[tuple[str, str, str], dict[str, object]] = defaultdict(dict)
    for template, item, tone in items:
        places[template, os.path.basename(item.source), tone][item.module] = None
    lines = []
    for (template, source, tone), modules in places.items():
        names = ", ".join(filter(None, _fold(modules)))
        lines.append(Span(template.format(f"{names} ({source})" if names else source), tone))
    return lines
