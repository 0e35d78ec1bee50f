"""The FP8 recipes that have names. `scaling.py` rounds as they say."""

from autoprec._formats.quantized import Quantized
from autoprec._policy.formats import register
from autoprec._policy.fp8 import RECIPES

for _name, _recipe in RECIPES.items():
    register(Quantized(_recipe, _name))
