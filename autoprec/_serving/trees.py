"""Pytrees that hold more than arrays, and the plain ones that stand for them in a checkpoint."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from autoprec._cast.trees import split_arrays

Path = tuple[str, ...]


class Outline(NamedTuple):
    """A pytree without its arrays: their paths, and a function that returns it with others."""

    paths: list[Path]
    fill: Callable[[Sequence[Any]], Any]


def split(tree: Any) -> tuple[list[Any], Outline]:
    """Returns a pytree's arrays, and all else about it."""
    paths, arrays, fill = split_arrays(tree, is_lazy)
    return arrays, Outline([tuple(map(_word, path)) for path in paths], fill)


def is_lazy(leaf: Any) -> bool:
    """Returns whether a leaf is an array that is read when asked for, as h5py's and zarr's are."""
    is_array = isinstance(leaf, (jax.Array, np.ndarray, np.generic))
    return not is_array and all(hasattr(leaf, name) for name in ("shape", "dtype", "__array__"))


def plain(outline: Outline, items: Sequence[Any]) -> Any:
    """Returns `items` in the outline's layout, with a dict for each node of a custom class."""

    def convert(node: Any) -> Any:
        if isinstance(node, _Slot):
            return items[node]
        pairs, treedef = jax.tree.flatten_with_path(node, lambda child: child is not node)
        if jax.tree_util.treedef_is_leaf(treedef):
            return None
        if type(node) in (dict, list, tuple):
            return jax.tree.unflatten(treedef, [convert(child) for _, child in pairs])
        children = {_word(key): convert(child) for (key,), child in pairs}
        return {word: child for word, child in children.items() if jax.tree.leaves(child)}

    return convert(outline.fill(list(map(_Slot, range(len(items))))))


class _Slot(int):
    """Holds the place of an array."""


class Schema:
    """The paths and dtypes of the weights. Paths outlast a checkpoint, where node types may not."""

    def __init__(
        self, paths: Sequence[Path], items: Sequence[Any], others: Sequence[Sequence[Any]]
    ) -> None:
        """`others` has for each item any further dtypes that its values may have."""
        self._others = {(*path, "values"): x for path, x in zip(paths, others, strict=True)}
        arrays, self._outline = split(list(items))
        self._dtypes = {
            (*paths[int(index)], *rest): x.dtype
            for (index, *rest), x in zip(self._outline.paths, arrays, strict=True)
        }

    def read(self, weights: Any) -> list[Any]:
        """Returns the items that `plain` laid out as `weights`."""
        arrays, outline = split(weights)
        found = dict(zip(outline.paths, arrays, strict=True))
        for path, dtype in self._dtypes.items():
            if path not in found:
                problem = "is missing"
            elif _canonical(found[path].dtype) not in (
                _canonical(dtype),
                *self._others.get(path, ()),
            ):
                problem = f"is {found[path].dtype}, not {dtype}"
            else:
                continue
            raise ValueError(
                f"{name(path)} {problem}. Pass serve the weights that for_inference returned with "
                "it, not the original parameters."
            )
        return self._outline.fill([found[path] for path in self._dtypes])


def name(path: Path) -> str:
    """Returns what a message calls the array at `path`."""
    return repr("/".join(path)) if path else "the array"


def _canonical(dtype: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)


def _word(key: Any) -> str:
    return jax.tree_util.keystr((key,), simple=True)
