"""Shows a report in a terminal, with rich, or in a notebook, as HTML."""

import dataclasses
import html
import io
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from autoprec._policy.dtypes import NAMES

GOOD, WARN, BAD, QUIET = "green", "yellow", "red", "dim"

# Mid tones, which read on a notebook's light theme and on its dark one.
_CSS = {GOOD: "color:#1a8a4a", WARN: "color:#b8740a", BAD: "color:#d63c3c", QUIET: "opacity:.65"}
_CELL = "padding:2px 10px;white-space:nowrap;text-align:{}"
_WIDTH = 160  # A table takes what it needs of this, so that it prints alike in any terminal.


class Phrase(NamedTuple):
    """Text with a tone. It is never read as markup."""

    text: str
    tone: str = ""


@dataclasses.dataclass(frozen=True)
class Code:
    """Lines to copy."""

    text: str


class Shown:
    """Gives a report its `str`, its rich rendering and its notebook HTML."""

    def _blocks(self) -> Iterable["Block"]:
        raise NotImplementedError

    def __rich__(self) -> RenderableType:
        return Group(*(_to_rich(block) for block in self._blocks()))

    def __repr__(self) -> str:
        out = io.StringIO()
        console = Console(file=out, width=_WIDTH, force_jupyter=False, color_system=None)
        for block in self._blocks():
            console.print(_to_rich(block), soft_wrap=not isinstance(block, Sheet))
        return "\n".join(line.rstrip() for line in out.getvalue().splitlines()).strip("\n")

    def _repr_html_(self) -> str:
        return f'<div style="overflow-x:auto">{"".join(map(_to_html, self._blocks()))}</div>'


@dataclasses.dataclass(frozen=True, repr=False)
class Sheet(Shown):
    """Rows under headings. The columns in `numeric` are aligned right."""

    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[Phrase]]
    numeric: Sequence[str] = ()

    def _blocks(self) -> Iterable["Block"]:
        return [self]


Block = Phrase | Code | Sheet


@dataclasses.dataclass(frozen=True, repr=False)
class Page(Shown):
    """Some blocks, one after another."""

    blocks: Sequence[Block]

    def _blocks(self) -> Iterable[Block]:
        return self.blocks


def dtype_name(dtype: Any) -> str:
    """Returns a dtype's short name, as policies spell it."""
    return NAMES.get(np.dtype(dtype), np.dtype(dtype).name)


def count_text(number: float) -> str:
    """Returns `number` to three digits, with an SI prefix."""
    for prefix in ("", " k", " M", " G", " T", " P"):
        if number < 999.5:
            return f"{number:.3g}{prefix}"
        number /= 1000
    return f"{number:.3g} E"


def bytes_text(size: float) -> str:
    """Returns `size` in bytes, KiB, MiB and so on."""
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} {unit}" if unit == "bytes" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def percent_text(share: float) -> str:
    """Returns a percentage that is 0% or 100% only if `share` is exactly so."""
    if share in (0, 1):
        return f"{share:.0%}"
    return "<0.1%" if share < 0.001 else ">99.9%" if share > 0.999 else f"{share:.1%}"


def scale_text(scale: float) -> str:
    """Returns a loss scale as it would be written in code."""
    exponent = math.log2(scale)
    return f"2**{exponent:.0f}" if exponent.is_integer() and exponent else f"{scale:g}"


def _to_rich(block: Block) -> RenderableType:
    if isinstance(block, Phrase):
        return Text(block.text, block.tone)
    if isinstance(block, Code):
        return Text(block.text, "bold")
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 1, 0, 0))
    for heading in block.headings:
        numeric = heading in block.numeric
        justify: Any = "right" if numeric else "left"
        table.add_column(heading, justify=justify, no_wrap=numeric, overflow="fold")
    for row in block.rows:
        table.add_row(*(Text(cell.text, cell.tone) for cell in row))
    return Group(Text(f"\n{block.title}", "bold"), table, Text())


def _to_html(block: Block) -> str:
    if isinstance(block, Phrase):
        return _tag("p", block, "margin:4px 0")
    if isinstance(block, Code):
        return _tag("pre", Phrase(block.text), "margin:4px 2em;white-space:pre-wrap")
    styles = [_CELL.format("right" if h in block.numeric else "left") for h in block.headings]
    head = "".join(
        _tag("th", Phrase(heading), f"{style};border-bottom:1px solid #8888")
        for heading, style in zip(block.headings, styles, strict=True)
    )
    rows = (
        "".join(_tag("td", cell, style) for cell, style in zip(row, styles, strict=True))
        for row in block.rows
    )
    return (
        '<table style="border-collapse:collapse;margin:12px 0">'
        + _tag("caption", Phrase(block.title), "text-align:left;font-weight:bold;caption-side:top")
        + f"<thead><tr>{head}</tr></thead>"
        + f"<tbody>{''.join(f'<tr>{row}</tr>' for row in rows)}</tbody></table>"
    )


def _tag(name: str, span: Phrase, style: str) -> str:
    return f'<{name} style="{style};{_CSS.get(span.tone, "")}">{html.escape(span.text)}</{name}>'
