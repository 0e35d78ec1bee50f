"""The arrays in a pytree: finding them, and changing their dtypes on purpose."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from autoprec._policy.dtypes import BF16, F32, FP16


def is_float(value: Any) -> bool:
    """Returns whether `value` is an array of floating-point numbers."""
    is_array = isinstance(value, (jax.Array, np.ndarray, np.generic))
    return is_array and jnp.issubdtype(value.dtype, jnp.floating)


def is_narrow(value: Any) -> bool:
    """Returns whether `value` is a bfloat16 or float16 array, or the type of one."""
    return hasattr(value, "shape") and getattr(value, "dtype", None) in (BF16, FP16)


def cast_tree(tree: Any, dtype: np.dtype | None, where: Callable[[Any], bool] = is_float) -> Any:
    """Returns `tree` with the leaves that `where` picks in `dtype`; itself if none would change."""

    def changes(leaf: Any) -> bool:
        return where(leaf) and leaf.dtype != dtype

    if dtype is None or not any(map(changes, jax.tree.leaves(tree))):
        return tree
    return jax.tree.map(lambda leaf: leaf.astype(dtype) if changes(leaf) else leaf, tree)


def widen(tree: Any) -> Any:
    """Returns `tree` with its 16-bit arrays in float32."""
    return cast_tree(tree, F32, is_narrow)


def split_arrays(
    tree: Any, also: Callable[[Any], bool] = lambda _: False
) -> tuple[list[Any], list[Any], Callable[[Sequence[Any]], Any]]:
    """Returns the key paths of a tree's arrays, those arrays, and a function that puts others back.

    A `jax.ShapeDtypeStruct` counts as an array, and so does what `also` picks. The function holds
    none, so no tracer escapes.
    """
    pairs, structure = jax.tree.flatten_with_path(tree)
    kinds = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)
    picked = [isinstance(leaf, kinds) or also(leaf) for _, leaf in pairs]
    slots = [i for i, is_array in enumerate(picked) if is_array]
    others = [None if picked[i] else leaf for i, (_, leaf) in enumerate(pairs)]

    def join(arrays: Sequence[Any]) -> Any:
        given = dict(zip(slots, arrays, strict=True))
        return jax.tree.unflatten(structure, [given.get(i, leaf) for i, leaf in enumerate(others)])

    return [pairs[i][0] for i in slots], [pairs[i][1] for i in slots], join
