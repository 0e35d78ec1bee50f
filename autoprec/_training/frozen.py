"""Parameters that are not trained: those outside `trainable=`, and those that Optax ignores."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from autoprec._jax import is_tracer, jaxprs
from autoprec._training.arrays import all_finite, no_change, trained_part

_FIX = "Pass a tree of bools shaped like the parameters, or a function that returns one."


class Trainable:
    """The leaves of `params` that `trainable=` picks. The others are hidden, as None."""

    def __init__(self, mask: Any, params: Any) -> None:
        self._params = params
        params = trained_part(params)
        # optax.tree_map_params finds the per-parameter state by passing a tree with no leaves.
        self._flags = None if mask is None or not jax.tree.leaves(params) else _flags(mask, params)

    def hide(self, tree: Any) -> Any:
        """Returns a tree that is shaped like the parameters, without its frozen leaves."""
        return self._map(lambda flag, x: x if flag else None, tree)

    def fill(self, updates: Any) -> Any:
        """Returns updates for all the parameters, given those for the trainable ones."""
        return self._map(lambda flag, u, p: u if flag else no_change(p), updates, self._params)

    def extra_args(self, extra_args: dict[str, Any]) -> dict[str, Any]:
        """Returns the arguments of Optax's line searches and the like, for the trainable leaves."""
        if self._flags is None:
            return extra_args
        adapt: dict[str, Callable[[Any], Any]] = {
            "grad": self.hide,
            "value_fn": self._on_all,
            "obj_fn": self._on_all,
            "grad_fn": lambda fn: self._on_all(fn, self.hide),
        }
        given = {name for name in adapt if extra_args.get(name) is not None}
        return {name: adapt[name](x) if name in given else x for name, x in extra_args.items()}

    def _on_all(self, fn: Any, finish: Callable[[Any], Any] = lambda result: result) -> Any:
        @functools.wraps(fn)  # Optax reads the signature.
        def wrapped(params: Any, *args: Any, **kwargs: Any) -> Any:
            params = self._map(lambda flag, new, old: new if flag else old, params, self._params)
            return finish(fn(params, *args, **kwargs))

        return wrapped

    def _map(self, fn: Callable[..., Any], *trees: Any) -> Any:
        if self._flags is None:
            return trees[0]
        pair = isinstance(trees[0], optax.LookaheadParams)
        flags = optax.LookaheadParams(self._flags, self._flags) if pair else self._flags
        return jax.tree.map(fn, flags, *trees)


def read_by(step: Callable[[Any], Any], grads: Any) -> Any:
    """Returns a tree of bools that says which of `grads` the function `step` reads.

    A check on any other would keep its backward pass alive, and let it skip a step.
    """
    leaves, structure = jax.tree.flatten(grads)
    everything = jax.tree.unflatten(structure, [True] * len(leaves))
    if not any(map(is_tracer, leaves)):
        finite = all_finite(leaves)
        if not is_tracer(finite) and finite:  # They are computed already, and skip nothing.
            return everything
    try:
        jaxpr = jax.make_jaxpr(lambda grads: step(grads))(grads)  # A new function is never cached.
    except jax.errors.JAXTypeError:  # An optimizer for eager use may branch on its values.
        return everything
    return jax.tree.unflatten(structure, jaxprs.used_inputs(jaxpr))


def _flags(mask: Any, params: Any) -> Any:
    """Returns a bool for each leaf of `params`."""
    # An Equinox model is callable too, and so is a class such as nnx.LoRAParam.
    if callable(mask) and jax.tree_util.all_leaves([mask]) and not isinstance(mask, type):
        mask = mask(params)
    for path, flag in jax.tree.leaves_with_path(mask):
        if is_tracer(flag) or np.shape(flag) != () or np.asarray(flag).dtype != bool:
            raise TypeError(
                f"trainable{jax.tree_util.keystr(path)} is a {type(flag).__name__}, where True or "
                f"False belongs. {_FIX}"
            )
    try:
        return jax.tree.map(lambda flag, x: jax.tree.map(lambda _: bool(flag), x), mask, params)
    except ValueError as error:
        cause = str(error).splitlines()[0][:200]
        raise ValueError(f"trainable= does not fit the parameters ({cause}). {_FIX}") from error
