"""Flax NNX modules as arguments. Flax is optional, and is used only if the caller imported it."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax

from autoprec._training.arrays import find_nodes


def _nnx() -> Any:
    return sys.modules.get("flax.nnx")


def is_diff_state(argnum: Any) -> bool:
    return _nnx() is not None and isinstance(argnum, _nnx().DiffState)


def is_variable(node: Any) -> bool:
    return _nnx() is not None and isinstance(node, _nnx().Variable)


def unboxed(tree: Any) -> Any:
    """Returns `tree` with the value of each `nnx.Variable` in its place."""
    return jax.tree.map(lambda x: x.get_value() if is_variable(x) else x, tree, is_leaf=is_variable)


def grad(fun: Callable[..., Any], argnums: Any, args: Sequence[Any]) -> Any:
    """Calls `nnx.grad` of a function with an auxiliary output. It keeps changes to modules."""
    nnx = _nnx()

    def from_the_start(spec: Any) -> Any:  # NNX would ignore the filter at a negative position.
        negative = is_diff_state(spec) and spec.argnum < 0
        return nnx.DiffState(spec.argnum + len(args), spec.filter) if negative else spec

    argnums = jax.tree.map(from_the_start, argnums, is_leaf=is_diff_state)
    return nnx.grad(fun, argnums=argnums, has_aux=True)(*args)


def differentiated(arg: Any, argnum: Any) -> Any:
    """Returns the part of an argument that `nnx.grad` returns gradients for."""
    nnx = _nnx()
    wrt = argnum.filter if is_diff_state(argnum) else nnx.Param

    def is_module(node: Any) -> bool:
        return isinstance(node, nnx.Module)

    return jax.tree.map(lambda x: nnx.state(x, wrt) if is_module(x) else x, arg, is_leaf=is_module)


class Threaded:
    """The modules among a call's arguments, whose state passes from one micro-batch to the next.

    Attributes:
        positions: Which arguments hold modules.
        state: All that they hold but parameters, such as BatchNorm's averages and dropout's keys.
    """

    def __init__(self, args: Sequence[Any]) -> None:
        nnx = _nnx()
        self._modules = {i: x for i, x in enumerate(args) if find_nodes(x, (nnx.Module, nnx.Rngs))}
        self._graphdef, self._params, self.state = nnx.split(self._modules, nnx.Param, ...)
        self.positions = list(self._modules)

    def call(self, fun: Callable[..., Any], state: Any, args: Sequence[Any]) -> tuple[Any, Any]:
        """Returns the next state and `fun`'s result, having run it on copies of the modules."""
        nnx = _nnx()
        copies = nnx.merge(self._graphdef, self._params, state, copy=True)
        result = fun(*(copies.get(i, arg) for i, arg in enumerate(args)))
        return nnx.split(copies, nnx.Param, ...)[2], result

    def finish(self, state: Any) -> None:
        """Writes the last state into the caller's modules."""
        _nnx().update(self._modules, state)


def check_stateless(trained: Any) -> None:
    """Raises for an NNX module with state: `jax.grad` would change a copy of it, and drop that."""
    if (nnx := _nnx()) is None:
        return
    for module in find_nodes(trained, nnx.Module):
        if jax.tree.leaves(nnx.state(module, nnx.Not(nnx.Param))):
            raise TypeError(
                f"{type(module).__name__} has state besides its parameters, such as BatchNorm's "
                "averages or dropout's keys, and changes to it would be lost. Pass "
                "argnums=nnx.DiffState(0, nnx.Param), which keeps them, or differentiate the "
                "params of `graphdef, params, state = nnx.split(model, nnx.Param, ...)`."
            )
