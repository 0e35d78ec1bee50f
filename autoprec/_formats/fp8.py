"""FP8 recipes as formats, with a name or without. `scaling.py` rounds as they say."""

import functools

from autoprec._formats.matmul import Format
from autoprec._formats.quantized import Quantized
from autoprec._policy.formats import FORMATS, register
from autoprec._policy.fp8 import FP8, RECIPES

for _name, _recipe in RECIPES.items():
    register(Quantized(_recipe, _name))


@functools.lru_cache(maxsize=256)
def format_for(compute: str | FP8) -> Format:
    """Returns the format that `Policy.compute` describes: a recipe, or any format's name."""
    return Quantized(compute, repr(compute)) if isinstance(compute, FP8) else FORMATS[compute]
