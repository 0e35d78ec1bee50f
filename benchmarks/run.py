"""Prints the cost of one gradient step under autoprec, beside hand-placed casts.

Memory and traffic are figures from XLA's H100 compiler, which needs no GPU. Where JAX has a GPU,
the real step is timed too, beside torch.autocast if torch is installed.
"""

import argparse
import dataclasses
import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

if not __package__:  # Run as a script.
    sys.path[0] = str(Path(__file__).parent.parent)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Leave torch some memory.

import jax

from benchmarks import accuracy, h100, overhead, rows, targets, timing
from benchmarks.models import MODELS

MEASURES = ("compile", "error", "trace", "overhead", "time")
COLUMNS = {  # figure: (the measure that gives it, heading, format)
    "memory": ("compile", "Memory, MiB", ".0f"),
    "traffic": ("compile", "Traffic, GiB", ".2f"),
    "error": ("error", "Gradient error", ".4f"),
    "trace": ("trace", "Trace, s", ".2f"),
    "time": ("time", "Timed step, ms", ".2f"),
}


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS, default=list(MODELS))
    add("--rows", nargs="+", metavar="ROW", help="such as torch_like, autoprec or fp8")
    add("--measure", nargs="+", choices=MEASURES, help="default: all, but time only with a GPU")
    add("--tiny", action="store_true", help="check that the code runs, on models of a toy size")
    add("--hlo", type=Path, metavar="FOLDER", help="save each compiled program there")
    args = parser.parse_args(argv)
    known = dict.fromkeys(row for name in args.models for row in rows.names(MODELS[name]))
    for row in args.rows or ():
        if row not in known:
            parser.error(f"The chosen models have no row {row!r}. Use one of {', '.join(known)}.")
    if args.measure is None:
        args.measure = [m for m in MEASURES if m != "time" or jax.default_backend() == "gpu"]
    if "compile" in args.measure:
        try:
            h100.device()
        except RuntimeError as error:
            parser.error(
                f"Cannot compile for an H100 ({error}). Run `make bench`, which installs JAX's "
                "CUDA plugin on Linux, or leave `compile` out of --measure."
            )
    return args


def measure_model(name: str, args: argparse.Namespace) -> Iterator[tuple[str, dict[str, float]]]:
    """Yields each row's name and figures."""
    model = MODELS[name]
    full, small = (model.configs["tiny" if args.tiny else size] for size in ("full", "small"))
    error = accuracy.GradientError(model, small) if "error" in args.measure else None
    inputs = timing.inputs(model, full) if "time" in args.measure else None
    chosen = [row for row in rows.names(model) if row in (args.rows or rows.default_names(name))]
    if "trace" in args.measure:
        traces = overhead.trace_seconds(model, [(row, full) for row in chosen])
    for index, row in enumerate(chosen):
        figures = {}
        if "compile" in args.measure:
            cost = h100.compile_cost(rows.step(model, row, full), *model.shapes(full))
            figures |= {"memory": cost.memory_mib, "traffic": cost.traffic_gib}
            if args.hlo:
                args.hlo.mkdir(parents=True, exist_ok=True)
                (args.hlo / f"{name}.{row}.hlo").write_text(cost.hlo)
        if error:
            figures["error"] = error(row)
        if "trace" in args.measure:
            figures["trace"] = traces[index]
        if inputs:
            figures["time"] = timing.jax_milliseconds(model, row, full, *inputs)
        yield row, figures
    if inputs:
        yield from time_torch(name, full, inputs)


def time_torch(name: str, config: Any, inputs: Any) -> Iterator[tuple[str, dict[str, float]]]:
    if importlib.util.find_spec("torch") is None:
        print("torch is not installed, so torch.autocast is not timed.", file=sys.stderr)
        return
    from benchmarks import torch_models

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    if device == "cuda" and not torch_models.torch.cuda.is_available():
        print("torch cannot see the GPU, so torch.autocast is not timed.", file=sys.stderr)
        return
    for row, compiled in (("torch.autocast, eager", False), ("torch.autocast, compiled", True)):
        step = torch_models.step(name, config, *inputs, device=device, compiled=compiled)
        yield row, {"time": timing.milliseconds(step)}


def measure_overhead(tiny: bool) -> Iterator[targets.Target]:
    gpt = MODELS["gpt"]
    deep = dataclasses.replace(gpt.configs["tiny" if tiny else "full"], layers=60)
    six = dataclasses.replace(deep, layers=6)
    cases = [("float32", deep), ("autoprec", deep), ("autoprec", six)]
    plain, ours, shallow = overhead.trace_seconds(gpt, cases, rounds=3)
    what = "gpt, 60 layers: autoprec"
    yield targets.Target(f"{what} / float32, trace", ours / plain, targets.TRACE_RATIO)
    yield targets.Target(f"{what} / 6 layers, trace", ours / shallow, targets.TRACE_GROWTH)
    added = overhead.call_milliseconds(autocast=True) - overhead.call_milliseconds(autocast=False)
    what = "ms that a `with` block adds to a call, 100 arrays"
    yield targets.Target(what, added, targets.CALL_MILLISECONDS)


def print_row(cells: Sequence[str], first_width: int, *, heading: bool = False) -> None:
    """Prints one line of a Markdown table, at once, since a whole table takes minutes."""
    first, *rest = cells
    print(f"| {first:{first_width}} |" + "".join(f" {cell:>14} |" for cell in rest), flush=True)
    if heading:
        print(f"|{'-' * (first_width + 2)}|" + f"{'-' * 15}:|" * len(rest))


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    print(f"JAX {jax.__version__}. One gradient step{' of toy models' * args.tiny}.")
    if "compile" in args.measure:
        print("Memory and traffic are figures from XLA's H100 compiler, not timings.")
    if "time" in args.measure:
        print(f"Steps are timed on this machine's {jax.devices()[0].device_kind}.")
    else:
        print("No step is timed: that needs a GPU, or `--measure time`.")

    columns = {figure: rest for figure, (by, *rest) in COLUMNS.items() if by in args.measure}
    results = {}
    for name in args.models if columns else ():
        print()
        print_row([name, *(heading for heading, _ in columns.values())], 25, heading=True)
        for row, figures in measure_model(name, args):
            results[name, row] = figures
            cells = (
                format(figures[f], spec) if f in figures else "" for f, (_, spec) in columns.items()
            )
            print_row([row, *cells], 25)

    found = [] if args.tiny else list(targets.of_results(results))
    if "overhead" in args.measure:
        found += measure_overhead(args.tiny)
    if found:
        print()
        print_row(["Target", "Measured", "At most", "Result"], 54, heading=True)
    for target in found:
        verdict = "met" if target.met else "missed"
        print_row([target.what, f"{target.measured:.3f}", f"{target.limit:.2f}", verdict], 54)


if __name__ == "__main__":
    main()
