"""The compute formats by name. Each file in `_formats/` enters its own when it is imported."""

from typing import Any

from autoprec._policy.dtypes import NAMES

# Each is a `_formats.matmul.Format`. A policy reads only its `name` and `operand_dtype`.
FORMATS: dict[str, Any] = {}


def register(format: Any) -> None:
    """Makes `format.name` a word that policies, module rules and flags accept."""
    assert format.name not in FORMATS, f"Two formats are called {format.name}."
    FORMATS[format.name] = format


def names() -> list[str]:
    """Returns the name of every format, the plain dtypes first."""
    return [*NAMES.values(), *sorted(FORMATS.keys() - NAMES.values())]
