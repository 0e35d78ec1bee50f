"""Fails if a figure from XLA's H100 compiler, or a real-size model's error, misses its target.

Memory, traffic, modelled times and collectives are deterministic, so CI can hold them. Timings
stay out, and so do the smaller models' errors, which lie within the spread between CPUs of their
targets.
"""

import argparse
import concurrent.futures
import multiprocessing
import sys
from collections.abc import Sequence

from benchmarks import accuracy, batches, collectives, eight_bits, h100, rows, serving, targets
from benchmarks.models import MODELS

COLLECTIVES = "collectives"
WITH_ERROR = ("gpt2", "gpt2_long")


def compile_row(name: str, row: str) -> dict[str, float]:
    model = MODELS[name]
    config = model.configs["full"]
    cost = h100.compile_cost(rows.step(model, row, config), *model.shapes(config))
    figures = cost.figures
    print(f"{name}: {row}, {h100.SHOWN.format_map(figures)}", flush=True)
    return figures


def errors(name: str) -> dict[tuple[str, str], float]:
    """Returns the gradient error of each of a model's rows that a target compares."""
    error = accuracy.GradientError(MODELS[name], MODELS[name].configs["small"])
    pairs = (
        pair for (n, *pair), limits in targets.RATIOS.items() if n == name and "error" in limits
    )
    return {(name, row): error(row) for row in dict.fromkeys(row for pair in pairs for row in pair)}


def main(argv: Sequence[str] | None = None) -> int:
    names = [
        *dict.fromkeys(name for name, *_ in targets.RATIOS),
        "batches",
        "eight_bits",
        COLLECTIVES,
        "decoding",
    ]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=names, default=names)
    parser.add_argument("--jobs", type=int, default=2, help="how many compiles run at once")
    args = parser.parse_args(argv)
    if args.jobs < 1:
        parser.error("--jobs must be at least 1.")
    h100.require(parser)

    # A row may serve several targets. The slowest compiles are listed first.
    needed = dict.fromkeys(
        (name, row) for name, *pair in targets.RATIOS if name in args.models for row in pair
    )
    layouts = collectives.LAYOUTS if COLLECTIVES in args.models else ()
    context = multiprocessing.get_context("spawn")  # JAX's threads do not survive a fork.
    with concurrent.futures.ProcessPoolExecutor(args.jobs, context) as pool:
        costs = {key: pool.submit(compile_row, *key) for key in needed}
        real = {x: pool.submit(batches.cost, x) for x in batches.ROWS if "batches" in args.models}
        quantised = eight_bits.ROWS if "eight_bits" in args.models else ()
        narrow = {row: pool.submit(eight_bits.cost, row) for row in quantised}
        accuracies = [pool.submit(errors, name) for name in WITH_ERROR if name in args.models]
        sent = {
            (layout, row): pool.submit(collectives.mebibytes, layout, row)
            for layout in layouts
            for row in collectives.ROWS
        }
        results = {key: job.result() for key, job in costs.items()}
        for key, error in (item for job in accuracies for item in job.result().items()):
            results[key]["error"] = error
        found = [
            *targets.of_results(results),
            *batches.of_results({row: job.result() for row, job in real.items()}),
            *eight_bits.of_results({row: job.result() for row, job in narrow.items()}),
            *collectives.of_results({key: job.result() for key, job in sent.items()}),
        ]
    if "decoding" in args.models:
        found += serving.costs()
    print(*found, sep="\n")
    return 0 if all(target.met for target in found) else 1


if __name__ == "__main__":
    sys.exit(main())
