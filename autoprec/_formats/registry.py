"""From a policy's compute format to the object that runs its matmuls."""

import functools

from autoprec._formats.matmul import Format
from autoprec._formats.multipass import MultiPass
from autoprec._formats.plain import Plain
from autoprec._formats.quantized import Quantized
from autoprec._policy.dtypes import parse_dtype
from autoprec._policy.fp8 import FP8, RECIPES
from autoprec._policy.policy import Compute


@functools.lru_cache(maxsize=256)
def format_for(compute: Compute) -> Format:
    """Returns the format that `Policy.compute` describes."""
    if isinstance(compute, FP8):
        return Quantized(compute, repr(compute))
    if compute in RECIPES:
        return Quantized(RECIPES[compute], compute)
    if compute in ("bf16x3", "bf16x6"):
        return MultiPass(passes=int(compute[-1]))
    return Plain(parse_dtype(compute, "compute"))
