"""The table of an explanation and the findings under it, folded to fit two screens or in full."""

import os
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from autoprec._policy import safety
from autoprec._reports import render
from autoprec._reports.explain.folding import fold
from autoprec._reports.explain.records import Found, Hazard, OpReport, Remark
from autoprec._reports.place import label
from autoprec._reports.render import BAD, GOOD, QUIET, WARN, Phrase

Item = OpReport | Hazard | Remark

_SHORT_NAMES = {
    "dot_general": "dot",
    "conv_general_dilated": "conv",
    "ragged_dot_general": "ragged_dot",
    "reduce_sum": "sum",
    "reduce_window_max": "max_pool",
    "integer_pow": "pow",
    "select_n": "where",
}
_PLAIN_WORDS = {
    safety.COMPUTE: "the policy",
    safety.FULL: "sensitive maths",
    safety.ACTIVATION: "pointwise",
    safety.KEEP: "as written",
    "": "no autocast",
}
_MOST_NAMES, _MOST_ROWS, _MOST_FINDINGS, _LONGEST_LINE = 3, 40, 25, 220


def sheet(found: Found, *, full: bool) -> render.Sheet:
    """Returns a row for the matmuls and one for the other ops of each module, in each dtype."""
    flagged = {(label(h.module, h.source), h.name, h.dtype) for h in found.hazards}
    places: dict[str, dict[tuple[bool, str], list[OpReport]]] = defaultdict(dict)
    for op in found.ops:
        key = not op.is_matmul, op.dtype
        places[label(op.module, op.source)].setdefault(key, []).append(op)

    def tone(where: str, ops: Sequence[OpReport]) -> str:
        if ops[0].is_matmul:
            return GOOD if ops[0].is_narrow else WARN
        return BAD if any((where, op.name, op.dtype) in flagged for op in ops) else ""

    contents = {
        where: [(key, _names(ops), _why(ops), tone(where, ops)) for key, ops in sorted(by.items())]
        for where, by in places.items()
    }
    rows, ranks = [], []
    for title, members in [(where, [where]) for where in contents] if full else fold(contents):
        for key, names, why, colour in contents[members[0]]:
            flops = sum(op.flops for where in members for op in places[where][key])
            count = Phrase(render.count_text(flops), QUIET if key[0] else "")
            rows.append([Phrase(title), Phrase(names), Phrase(key[1], colour), count, Phrase(why)])
            ranks.append(((BAD, WARN, GOOD, "").index(colour), -flops))
    title = "What runs in which precision"
    if not full and len(rows) > _MOST_ROWS:
        title += f": the {_MOST_ROWS} rows of {len(rows)} that matter most"
        chosen = sorted(range(len(rows)), key=ranks.__getitem__)[:_MOST_ROWS]
        rows = [rows[i] for i in sorted(chosen)]
    return render.Sheet(title, ("Where", "Ops", "Runs in", "FLOPs", "Why"), rows, ["FLOPs"])


def findings(found: Found, *, full: bool) -> list[Phrase]:
    """Returns one line for each finding and reason, the gravest first."""
    kinds: list[tuple[str, Iterable[Item], str]] = [
        ("Hazard: {0.dtype} {0.kind} ({0.name})", found.hazards, BAD),
        ("Duplicate {.name}", found.duplicates, WARN),
        ("Hidden matmul ({.name})", found.hidden, WARN),
        ("Wide matmul", found.wide_matmuls, WARN),
        ("No rewrite {.name}", found.declined, ""),
        ("Extra care for a matmul", (op for op in found.ops if op.use and op.is_narrow), ""),
        ("{.dtype} matmul", found.fallbacks, ""),
        ("Rewrite {.name}", found.rewrites, ""),
    ]
    result = [line for kind in kinds for line in lines(*kind, full=full)]
    if full or len(result) <= _MOST_FINDINGS:
        return result
    return [*result[:_MOST_FINDINGS], Phrase(f"And {len(result) - _MOST_FINDINGS} more.", QUIET)]


def lines(template: str, items: Iterable[Item], tone: str, *, full: bool) -> Iterator[Phrase]:
    """Yields a line for each reason, with the places that have it."""
    groups: dict[tuple[str, str], list[Item]] = defaultdict(list)
    for item in items:
        rule = f" (the rule {item.use!r})" if isinstance(item, OpReport) and item.use else ""
        groups[template.format(item), item.reason + rule].append(item)
    for (what, reason), group in groups.items():
        room = None if full else _LONGEST_LINE - len(what) - len(reason) - len(" in : ")
        text = f"{what} in {where(group, room)}: {reason}"
        yield Phrase(text if full else wrapped(text), tone)


def where(items: Iterable[Item], room: int | None) -> str:
    """Names the items' places: folded, and as many as fit in `room` characters, or else all."""
    sources: dict[str, dict[str, None]] = defaultdict(dict)
    for item in items:
        sources[os.path.basename(item.source)][item.module] = None
    places = [
        f"{title} ({source})" if title else source or "?"
        for source, modules in sources.items()
        for title in (modules if room is None else (title for title, _ in fold(modules)))
    ]
    if room is None:
        return ", ".join(places)
    texts = [_some(places, ", ", n, " and {} more") for n in range(1, min(len(places), 6) + 1)]
    return max((text for text in texts if len(text) <= room), key=len, default=texts[0])


def wrapped(text: str) -> str:
    """Breaks only a line that no terminal would show well. Shorter ones stay whole, to grep."""
    return textwrap.fill(text, _LONGEST_LINE, subsequent_indent="  ", break_on_hyphens=False)


def _names(ops: Sequence[OpReport]) -> str:
    """Names the sensitive ops first, since those are the ones that people look for."""
    ordered = sorted(ops, key=lambda op: (op.name != "exp", safety.lookup(op.name).rule != "full"))
    names = list(dict.fromkeys(_SHORT_NAMES.get(op.name, op.name) for op in ordered))
    return _some(names, " ", _MOST_NAMES, " +{}")


def _why(ops: Sequence[OpReport]) -> str:
    """A module rule outranks the safety list, of whose rules the one that asks most is named."""
    if origins := sorted({op.module_rule for op in ops} - {""}):
        return "rule for " + ", ".join(origins)
    if any(op.use or (op.is_matmul and op.rule and not op.is_narrow) for op in ops):
        return "see below"
    rules = {op.rule for op in ops}
    return next(words for rule, words in _PLAIN_WORDS.items() if rule in rules)


def _some(names: Sequence[str], separator: str, most: int, more: str) -> str:
    return separator.join(names[:most]) + more.format(len(names) - most) * (len(names) > most)
