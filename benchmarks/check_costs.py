"""Fails if a memory or traffic figure from XLA's H100 compiler misses its target.

Those figures are deterministic, so CI can hold them. Timings stay out.
"""

import argparse
import concurrent.futures
import multiprocessing
import sys
from collections.abc import Sequence

from benchmarks import h100, rows, serving, targets
from benchmarks.models import MODELS


def compile_row(name: str, row: str) -> dict[str, float]:
    model = MODELS[name]
    config = model.configs["full"]
    cost = h100.compile_cost(rows.step(model, row, config), *model.shapes(config))
    print(f"{name}: {row}, {cost.memory_mib:.0f} MiB, {cost.traffic_gib:.2f} GiB", flush=True)
    return {"memory": cost.memory_mib, "traffic": cost.traffic_gib}


def main(argv: Sequence[str] | None = None) -> int:
    names = [*dict.fromkeys(name for name, *_ in targets.RATIOS), "decoding"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=names, default=names)
    parser.add_argument("--jobs", type=int, default=2, help="how many compiles run at once")
    args = parser.parse_args(argv)
    h100.require(parser)

    # A row may serve several targets. The slowest compiles are listed first.
    needed = dict.fromkeys(
        (name, row) for name, *pair in targets.RATIOS if name in args.models for row in pair
    )
    context = multiprocessing.get_context("spawn")  # JAX's threads do not survive a fork.
    with concurrent.futures.ProcessPoolExecutor(args.jobs, context) as pool:
        jobs = {key: pool.submit(compile_row, *key) for key in needed}
        found = list(targets.of_results({key: job.result() for key, job in jobs.items()}))
    if "decoding" in args.models:
        found += serving.costs()
    print(*found, sep="\n")
    return 0 if all(target.met for target in found) else 1


if __name__ == "__main__":
    sys.exit(main())
