"""What autoprec aims for, as ratios within one run."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

Results = Mapping[tuple[str, str], Mapping[str, float]]  # (model, row) -> figures by name

FIGURES = ("memory", "traffic", "error")
# (model, row, baseline) -> the largest ratio allowed for each of FIGURES
RATIOS = {
    ("gpt", "autoprec", "torch_like"): (0.90, 1.02, 0.85),
    ("llama", "autoprec", "torch_like"): (1.00, 1.05, 1.00),
    ("resnet50", "autoprec", "torch_like"): (1.00, 1.05, 1.00),
    ("scanned", "autoprec", "torch_like"): (1.00, 1.05, 1.00),
    ("gpt", "autoprec_bf16_activations", "hand_tuned"): (0.90, 0.95, 1.05),
    ("gpt", "autoprec_bf16_activations", "all_bf16"): (1.00, 1.00, 1.00),
}
TRACE_RATIO = 2.5  # to the same model without autocast
TRACE_GROWTH = 10.0  # from 6 layers to 60
CALL_MILLISECONDS = 2.0


class Target(NamedTuple):
    what: str
    measured: float
    limit: float

    @property
    def met(self) -> bool:
        return self.measured <= self.limit


def of_results(results: Results) -> Iterator[Target]:
    """Yields each target whose row and baseline were both measured."""

    def ratio(model: str, row: str, baseline: str, figure: str, limit: float) -> Iterator[Target]:
        ours, theirs = (results.get((model, name), {}) for name in (row, baseline))
        if figure in ours and figure in theirs:
            what = f"{model}: {row} / {baseline}, {figure}"
            yield Target(what, ours[figure] / theirs[figure], limit)

    for key, limits in RATIOS.items():
        for figure, limit in zip(FIGURES, limits, strict=True):
            yield from ratio(*key, figure, limit)
    for model in dict.fromkeys(model for model, _ in results):
        for row in ("autoprec", "autoprec_bf16_activations"):
            yield from ratio(model, row, "float32", "trace", TRACE_RATIO)
