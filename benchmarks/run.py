"""Prints the cost of one gradient step under autoprec, beside hand-placed casts.

Memory, traffic and collectives are figures from XLA's H100 compiler, which needs no GPU.
`--measure time` times the real step on this machine, beside torch.autocast if that is installed.
"""

import argparse
import dataclasses
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

if not __package__:  # Run as a script.
    sys.path[0] = str(Path(__file__).parent.parent)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Leave torch some memory.

import jax

from benchmarks import accuracy, collectives, h100, overhead, rows, tables, targets, timing
from benchmarks.models import MODELS

MEASURES = ("compile", "error", "trace", "collectives", "overhead", "time")
COLUMNS = {  # figure: (the measure that gives it, heading, format)
    "memory": ("compile", "Memory, MiB", ".0f"),
    "traffic": ("compile", "Traffic, GiB", ".2f"),
    "modelled time": ("compile", "Modelled, ms", ".1f"),
    "error": ("error", "Gradient error", ".4f"),
    "trace": ("trace", "Trace, s", ".2f"),
    "time": ("time", "Timed step, ms", ".2f"),
}


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS, default=list(MODELS))
    add("--rows", nargs="+", metavar="ROW", help="such as torch_like, autoprec or fp8")
    add("--ours", action="store_true", help="leave out the hand-cast rows, which rarely change")
    add(
        "--measure",
        nargs="+",
        choices=MEASURES,
        help="default: all but time, or with a GPU only time",
    )
    add("--tiny", action="store_true", help="check that the code runs, on models of a toy size")
    add("--hlo", type=Path, metavar="FOLDER", help="save each compiled program there")
    args = parser.parse_args(argv)
    known = dict.fromkeys(row for name in args.models for row in rows.names(MODELS[name]))
    for row in args.rows or ():
        if row not in known:
            parser.error(f"The chosen models have no row {row!r}. Use one of {', '.join(known)}.")
    if args.measure is None:
        args.measure = ["time"] if jax.default_backend() == "gpu" else list(MEASURES[:-1])
    if {"compile", "collectives"}.intersection(args.measure):
        h100.require(parser)
    return args


def measure_model(name: str, args: argparse.Namespace) -> Iterator[tuple[str, dict[str, float]]]:
    """Yields each row's name and figures."""
    model = MODELS[name]
    full, small = (model.configs["tiny" if args.tiny else size] for size in ("full", "small"))
    error = accuracy.GradientError(model, small) if "error" in args.measure else None
    chosen = [row for row in rows.names(model) if row in (args.rows or rows.default_names(name))]
    chosen = [row for row in chosen if row in rows.POLICIES or not args.ours]
    if "trace" in args.measure:
        traces = overhead.trace_seconds(model, [(row, full) for row in chosen])
    for index, row in enumerate(chosen):
        figures = {}
        if "compile" in args.measure:
            cost = h100.compile_cost(rows.step(model, row, full), *model.shapes(full))
            figures |= cost.figures
            if args.hlo:
                args.hlo.mkdir(parents=True, exist_ok=True)
                (args.hlo / f"{name}.{row}.hlo").write_text(cost.hlo)
        if error:
            figures["error"] = error(row)
        if "trace" in args.measure:
            figures["trace"] = traces[index]
        if "time" in args.measure:
            figures["time"] = timing.milliseconds(timing.gradient_steps(name, full, [row]))[row]
        yield row, figures
    if "time" in args.measure and not args.ours:
        steps = timing.gradient_steps(name, full, timing.TORCH_ROWS)
        yield from ((row, {"time": time}) for row, time in timing.milliseconds(steps).items())


def measure_collectives(ours: bool) -> Iterator[targets.Target]:
    """Prints their table, then yields their targets."""
    tables.heading("Eight H100s, MiB", *collectives.KINDS[:3], "others")
    results = {}
    for layout in collectives.LAYOUTS:
        for row in (
            row for row, (by_hand, _) in collectives.ROWS.items() if not (ours and by_hand)
        ):
            results[layout, row] = collectives.mebibytes(layout, row)
            sizes = list(results[layout, row].values())
            tables.row(f"{layout}: {row}", *(f"{x:.0f}" for x in (*sizes[:3], sum(sizes[3:]))))
    yield from collectives.of_results(results)


def measure_overhead(tiny: bool) -> Iterator[targets.Target]:
    gpt = MODELS["gpt"]
    deep = dataclasses.replace(gpt.configs["tiny" if tiny else "full"], layers=60)
    six = dataclasses.replace(deep, layers=6)
    cases = [("float32", deep), ("autoprec", deep), ("autoprec", six)]
    plain, ours, shallow = overhead.trace_seconds(gpt, cases, rounds=3)
    what = "gpt, 60 layers: autoprec"
    yield targets.Target(f"{what} / float32, trace", ours / plain, targets.TRACE_RATIO)
    yield targets.Target(f"{what} / 6 layers, trace", ours / shallow, targets.TRACE_GROWTH)
    steps = 4 if tiny else 64
    ours, plain = (overhead.recurrence_seconds(autocast=on, steps=steps) for on in (True, False))
    what = f"a recurrence of {steps} steps: autoprec / float32, trace and compile"
    yield targets.Target(what, ours / plain, targets.RECURRENCE_RATIO)
    added = overhead.call_milliseconds(autocast=True) - overhead.call_milliseconds(autocast=False)
    what = "ms that a `with` block adds to a call, 100 arrays"
    yield targets.Target(what, added, targets.CALL_MILLISECONDS)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    print(f"JAX {jax.__version__}. One gradient step{' of toy models' * args.tiny}.")
    if "compile" in args.measure:
        print("Memory and traffic are figures from XLA's H100 compiler, not timings.")
        print("The modelled time is a model of that program, and no timing either.")
    if "time" in args.measure:
        print(f"Steps are timed on this machine's {jax.devices()[0].device_kind}.")
    else:
        print("No step is timed: for that, run `make bench-time`.")

    columns = {figure: rest for figure, (by, *rest) in COLUMNS.items() if by in args.measure}
    results = {}
    for name in args.models if columns else ():
        tables.heading(name, *(heading for heading, _ in columns.values()))
        for row, figures in measure_model(name, args):
            results[name, row] = figures
            cells = (
                format(figures[f], spec) if f in figures else "" for f, (_, spec) in columns.items()
            )
            tables.row(row, *cells)

    found = [] if args.tiny else list(targets.of_results(results))
    if "collectives" in args.measure:
        found += measure_collectives(args.ours)
    if "overhead" in args.measure:
        found += measure_overhead(args.tiny)
    print("", *found, sep="\n")


if __name__ == "__main__":
    main()
