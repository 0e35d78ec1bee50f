"""The casts that change a type on purpose: `output_dtype` and `param_dtype`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def is_float(value: Any) -> bool:
    """Returns whether `value` is an array of floating-point numbers."""
    is_array = isinstance(value, (jax.Array, np.ndarray, np.generic))
    return is_array and jnp.issubdtype(value.dtype, jnp.floating)


def cast_tree(tree: Any, dtype: np.dtype | None, where: Callable[[Any], bool] = is_float) -> Any:
    """Returns `tree` with the leaves that `where` picks in `dtype`; itself if none would change."""

    def changes(leaf: Any) -> bool:
        return where(leaf) and leaf.dtype != dtype

    if dtype is None or not any(map(changes, jax.tree.leaves(tree))):
        return tree
    return jax.tree.map(lambda leaf: leaf.astype(dtype) if changes(leaf) else leaf, tree)
