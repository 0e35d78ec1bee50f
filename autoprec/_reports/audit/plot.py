"""Draws the magnitudes of each matmul's values and gradients against its format's range."""

from collections.abc import Sequence
from typing import Any

from autoprec._reports.audit.matmuls import WIDEN, MatmulReport, Range
from autoprec._reports.place import label
from autoprec._reports.render import scale_text

_FITS, _OUTSIDE, _FORMAT, _SCALED = "#2563a8", "#d63c3c", "#e3efe3", "#1a8a4a"
_MOST_LABELS = 32  # With more rows than this, they get thinner and the figure grows no taller.
_LONGEST_LABEL = 48


def plot_ranges(matmuls: Sequence[MatmulReport], scale: float, recommended: float | None) -> Any:
    """Returns a figure with one row for each matmul, and a second panel if there are gradients."""
    try:
        from matplotlib import lines, patches, pyplot
    except ImportError as error:
        raise ImportError("plot() needs matplotlib. Run: pip install matplotlib") from error
    if not matmuls:
        raise ValueError("The audited function has no matmul under autocast, so nothing to plot.")

    panels = 2 if any(matmul.gradients for matmul in matmuls) else 1
    size = 3 + 4 * panels, 1.6 + 0.18 * min(len(matmuls), _MOST_LABELS)
    figure, axes = pyplot.subplots(
        1, panels, figsize=size, sharey=True, squeeze=False, layout="constrained"
    )
    values, gradients = axes[0][0], axes[0][-1]
    legend = [
        patches.Patch(color=_FORMAT, label="the format's range"),
        lines.Line2D([], [], color=_FITS, marker="o", label="1st percentile, median, maximum"),
        lines.Line2D([], [], color=_OUTSIDE, marker="o", label="outside, and needs action"),
    ]
    _panel(values, "Operands and result", matmuls, [matmul.values for matmul in matmuls])
    if panels == 2:
        title = f"Gradients at loss scale {scale_text(scale)}"
        better = _gradients(matmuls, recommended) if recommended else []
        _panel(gradients, title, matmuls, _gradients(matmuls, scale), better)
        if recommended:
            text = f"at {scale_text(recommended)}"
            legend.append(lines.Line2D([], [], color=_SCALED, linewidth=1, label=text))
    rows = _labelled(matmuls)
    values.set_yticks(rows, [_name(matmuls[row]) for row in rows], fontsize=8, parse_math=False)
    for row, tick in zip(rows, values.get_yticklabels(), strict=True):
        tick.set_color(_OUTSIDE if matmuls[row].action == WIDEN else "black")
    values.set_ylim(len(matmuls) - 0.5, -0.5)
    figure.legend(handles=legend, loc="outside lower center", ncols=4, frameon=False, fontsize=8)
    pyplot.close(figure)  # Or a notebook would show it twice, and pyplot would keep it for good.
    return figure


def _labelled(matmuls: Sequence[MatmulReport]) -> list[int]:
    """Returns the rows that get a name: the worst first, while there is room between them."""
    rows: list[int] = []
    for row in sorted(range(len(matmuls)), key=lambda row: matmuls[row].rank()):
        if all(abs(row - other) >= 0.7 * len(matmuls) / _MOST_LABELS for other in rows):
            rows.append(row)
    return sorted(rows)


def _name(matmul: MatmulReport) -> str:
    name, half = label(matmul.module, matmul.source, matmul.iteration), _LONGEST_LABEL // 2
    short = (
        name
        if len(name) <= _LONGEST_LABEL
        else f"{name[:half]}\N{HORIZONTAL ELLIPSIS}{name[-half:]}"
    )
    return f"{short}  {matmul.format}"


def _gradients(matmuls: Sequence[MatmulReport], scale: float) -> list[Range | None]:
    def scaled(span: Range) -> Range:
        moved = span._fields[: 5 if span.follows_data else 3]
        return span._replace(**{name: getattr(span, name) * scale for name in moved})

    return [matmul.gradients and scaled(matmul.gradients) for matmul in matmuls]


def _panel(
    axis: Any,
    title: str,
    matmuls: Sequence[MatmulReport],
    spans: Sequence[Range | None],
    alternatives: Sequence[Range | None] = (),
) -> None:
    thin = max(min(1, 2 * _MOST_LABELS / len(spans)), 0.2)
    for row, span in enumerate(spans):
        if span:
            band = [row - 0.5, row + 0.5]
            axis.fill_betweenx(band, span.floor, span.ceiling, color=_FORMAT, linewidth=0)
            style = {"color": _FITS, "linewidth": 1.5 * thin, "markersize": 4 * thin}
            if matmuls[row].action and (span.median < span.floor or span.largest > span.ceiling):
                style |= {"color": _OUTSIDE, "zorder": 3}
            if span.largest > span.ceiling:  # One overflow must stand out among a thousand rows.
                style |= {"linewidth": 1.5, "markersize": 4}
            axis.plot(span[:3], [row] * 3, marker="o", markevery=[1], **style)
    for row, span in enumerate(alternatives):
        if span:
            axis.plot(span[:3], [row + 0.3] * 3, color=_SCALED, linewidth=thin)
    # bf16 spans 78 decades, so show the data and only those limits that are near it.
    shown = [x for span in (*spans, *alternatives) if span for x in span[:3]] or [1.0]
    limits = [x for span in spans if span for x in (span.floor, span.ceiling)]
    shown += [x for x in limits if min(shown) / 1e8 < x < max(shown) * 1e8]
    axis.set(xscale="log", xlim=(min(shown) / 10, max(shown) * 10), xlabel="Magnitude")
    axis.set_title(title, fontsize=10)
    axis.grid(axis="x", linewidth=0.3)
