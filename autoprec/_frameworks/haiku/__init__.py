"""Haiku. Importing it imports Flax too, so `interceptors` waits until the user has done so."""

import importlib
from typing import Any

from autoprec._frameworks.registry import Framework, register


def _intercept() -> Any:
    return importlib.import_module(f"{__name__}.interceptors").intercept()


register(Framework("haiku", _intercept))
