"""From a policy's compute format to the object that runs its matmuls."""

import functools

from autoprec._formats.matmul import Format
from autoprec._formats.quantized import Quantized
from autoprec._policy.formats import FORMATS
from autoprec._policy.fp8 import FP8
from autoprec._policy.policy import Compute


@functools.lru_cache(maxsize=256)
def format_for(compute: Compute) -> Format:
    """Returns the format that `Policy.compute` describes."""
    return Quantized(compute, repr(compute)) if isinstance(compute, FP8) else FORMATS[compute]
