"""Descriptions of FP8 recipes."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class FP8:
    """An FP8 recipe."""


RECIPES: dict[str, FP8] = {}
