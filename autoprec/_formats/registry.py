"""From a policy's compute format to the object that runs its matmuls."""

import functools

from autoprec._formats.matmul import Format
from autoprec._formats.plain import Plain
from autoprec._policy.dtypes import parse_dtype
from autoprec._policy.policy import Compute


@functools.lru_cache(maxsize=256)
def format_for(compute: Compute) -> Format:
    """Returns the format that `Policy.compute` describes."""
    return Plain(parse_dtype(compute, "compute"))
