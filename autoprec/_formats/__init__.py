"""Matmul formats. Each knows how to run one matmul."""

from autoprec._formats.delayed import delayed_scaling
from autoprec._policy.fp8 import FP8, Scaled

__all__ = ["FP8", "Scaled", "delayed_scaling"]
