"""Haiku. Importing it imports Flax too, so `interceptors` waits until the user has done so."""

import importlib

from autoprec._frameworks.registry import Framework, register

register(
    Framework(
        "haiku",
        {"haiku": "hk", "haiku.nets": "hk.nets"},
        intercept=lambda: importlib.import_module(f"{__name__}.interceptors").intercept(),
    )
)
