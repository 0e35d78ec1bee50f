"""The benchmark's models, each written once without casts, with its hand-cast versions."""

from benchmarks.models import gpt, llama, resnet
from benchmarks.models.base import Model

MODELS: dict[str, Model] = {
    "gpt2": gpt.GPT2,
    "gpt2_long": gpt.LONG,
    "gpt2_wide": gpt.WIDE,
    "llama_128k": llama.LARGE,
    "gpt": gpt.MODEL,
    "llama": llama.MODEL,
    "resnet50": resnet.MODEL,
    "scanned": gpt.SCANNED,
}
