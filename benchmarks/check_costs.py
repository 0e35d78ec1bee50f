"""Fails if a memory or traffic figure from XLA's H100 compiler misses its target.

Those figures are deterministic, so CI can hold them. Timings stay out.
"""

import sys

from benchmarks import h100, rows, targets
from benchmarks.models import MODELS


def main() -> int:
    results = {}
    for name, *pair in targets.RATIOS:
        for row in (row for row in pair if (name, row) not in results):
            model, config = MODELS[name], MODELS[name].configs["full"]
            cost = h100.compile_cost(rows.step(model, row, config), *model.shapes(config))
            results[name, row] = {"memory": cost.memory_mib, "traffic": cost.traffic_gib}
            print(
                f"{name}: {row}, {cost.memory_mib:.0f} MiB, {cost.traffic_gib:.2f} GiB", flush=True
            )
    found = list(targets.of_results(results))
    for target in found:
        verdict = "met" if target.met else "MISSED"
        print(f"{target.what}: {target.measured:.3f}, at most {target.limit:.2f}: {verdict}")
    return 0 if all(target.met for target in found) else 1


if __name__ == "__main__":
    sys.exit(main())
