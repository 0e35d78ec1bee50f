"""What autoprec aims for, as ratios within one run."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

Results = Mapping[tuple[str, str], Mapping[str, float]]  # (model, row) -> figures by name

# (model, row, baseline) -> the largest ratio allowed for each figure
RATIOS = {
    ("gpt2", "autoprec", "torch_like_cudnn"): {"memory": 0.56, "traffic": 0.95, "error": 1.00},
    ("gpt2", "autoprec_bf16_activations", "expert_chunked"): {"memory": 1.00, "traffic": 1.00},
    ("gpt2", "autoprec", "expert"): {"modelled time": 1.05},
    ("gpt2", "autoprec_bf16_activations", "expert"): {"modelled time": 1.00},
    ("gpt2_wide", "autoprec", "expert"): {"modelled time": 1.05},
    ("gpt2_wide", "autoprec_bf16_activations", "expert"): {"modelled time": 1.00},
    ("gpt2_long", "autoprec", "torch_like_cudnn"): {"memory": 0.40, "traffic": 0.95, "error": 1.00},
    ("gpt2_long", "autoprec_blockwise", "torch_like"): {"memory": 0.15, "error": 1.00},
    ("resnet50", "autoprec", "torch_like"): {"memory": 1.00, "traffic": 1.05, "error": 1.00},
    ("resnet50", "autoprec_maximum", "autoprec"): {"memory": 1.005, "traffic": 1.005},
    ("resnet50", "autoprec_where", "autoprec"): {"memory": 1.005, "traffic": 1.005},
    ("llama", "autoprec", "torch_like"): {"memory": 1.00, "traffic": 1.05, "error": 1.00},
    ("gpt", "autoprec", "torch_like"): {"memory": 0.90, "traffic": 1.02, "error": 0.85},
    ("gpt", "autoprec_bf16_activations", "hand_tuned"): {
        "memory": 0.90,
        "traffic": 0.95,
        "error": 1.05,
    },
    ("gpt", "autoprec_bf16_activations", "all_bf16"): {
        "memory": 1.00,
        "traffic": 1.00,
        "error": 1.00,
    },
    ("scanned", "autoprec", "torch_like"): {"memory": 1.00, "traffic": 1.05, "error": 1.00},
}
# (row, baseline) of batches.py -> the same
BATCHES = {
    ("padded", "causal"): {"memory": 1.10, "traffic": 1.05},
    ("packed", "causal"): {"memory": 1.10, "traffic": 1.10},
    ("dropout", "dropout_by_hand"): {"memory": 0.30, "traffic": 1.10},
    ("no_cudnn", "no_cudnn_by_hand"): {"traffic": 1.00},
}
CAUSAL = {"memory": 1897, "traffic": 14.8}  # MiB and GiB: the baseline of those must not grow.
# A row of eight_bits.py -> its modelled time to the expert's: what is held, and what is aimed for
EIGHT_BITS = {"fp8": (0.70, 0.68), "fp8_rowwise": (0.79, 0.75), "int8": (0.80, 0.78)}
# A decoding step's traffic, to float32's. A head keeps 16 bits, so the others are of the layers.
DECODING = {"for_inference": 0.52}
DECODING_LAYERS = {
    "int8_weights": 0.30,
    "fp8_weights": 0.30,
    "int4_weights": 0.18,
    "nf4_weights": 0.18,
}
QLORA_GIB = 7.4  # torchtune's published figure for Llama 3.1 8B
TRACE_RATIO = 2.5  # to the same model without autocast
TRACE_GROWTH = 10.0  # from 6 layers to 60
RECURRENCE_RATIO = 4.0  # to trace and compile, to the same without autocast
CALL_MILLISECONDS = 2.0


class Target(NamedTuple):
    what: str
    measured: float
    limit: float

    @property
    def met(self) -> bool:
        return self.measured <= self.limit

    def __str__(self) -> str:
        verdict = "met" if self.met else "MISSED"
        return f"{self.what}: {self.measured:.3f}, at most {self.limit:g}: {verdict}"


def of_results(results: Results) -> Iterator[Target]:
    """Yields each target whose row and baseline were both measured."""

    def ratio(model: str, row: str, baseline: str, figure: str, limit: float) -> Iterator[Target]:
        ours, theirs = (results.get((model, name), {}) for name in (row, baseline))
        if figure in ours and figure in theirs:
            what = f"{model}: {row} / {baseline}, {figure}"
            yield Target(what, ours[figure] / theirs[figure], limit)

    for key, limits in RATIOS.items():
        for figure, limit in limits.items():
            yield from ratio(*key, figure, limit)
    for model in dict.fromkeys(model for model, _ in results):
        for row in ("autoprec", "autoprec_bf16_activations"):
            yield from ratio(model, row, "float32", "trace", TRACE_RATIO)
