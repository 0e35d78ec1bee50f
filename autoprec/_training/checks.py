"""Clear errors for arguments that don't belong together."""

import difflib
import sys
from collections.abc import Callable, Iterable
from typing import Any

import jax
import optax

from autoprec._training.arrays import is_narrow
from autoprec._training.state import OptimizerState

# The parts of the state, and what decides the layout of each.
_PARTS = {
    "window": "accumulate=",
    "remainders": "rounding= or dtypes of the parameters",
    "inner": "inner optimizer, state_dtype= or parameters",
}


def check_update(
    init: Callable[[optax.Params], OptimizerState], grads: Any, state: Any, params: Any
) -> optax.Params | None:
    """Raises unless `init` could have made `state`. Returns the `params` that have gradients."""
    if not isinstance(state, OptimizerState):
        raise TypeError(
            f"update got a {type(state).__name__} where the state of autoprec.optimizer belongs. "
            "Call update(grads, opt_state, params) with what this optimizer's init returned, and "
            "restore a checkpoint with that as its target."
        )
    if params is None and state.remainders is not None and jax.tree.leaves(grads):
        raise ValueError(
            "update got no params, and needs them to round a step into 16-bit weights. "
            "Call update(grads, opt_state, params)."
        )
    if params is not None and not isinstance(params, optax.LookaheadParams):
        params = _with_gradients(params, grads)
    expected = jax.eval_shape(init, grads if params is None else params)
    for part, cause in _PARTS.items():
        wanted, found = (_layout(getattr(each, part)) for each in (expected, state))
        if wanted != found:
            detail = min(wanted ^ found)
            raise ValueError(
                f"opt_state comes from another optimizer: it "
                f"{'lacks' if detail in wanted else 'has an unexpected'} {part}{detail}. "
                f"It was made with a different {cause}. "
                "Use the settings that made it, or start again from this optimizer's init."
            )
    return params


def check_extra_args(names: Iterable[str]) -> None:
    """Optax ignores keywords that it doesn't know, so a misspelt `weight` would go unnoticed."""
    if close := difflib.get_close_matches("weight", list(names), n=1, cutoff=0.8):
        raise TypeError(f"update got {close[0]}=. A micro-batch's weight is passed as weight=.")


def check_stateless(trained: Any) -> None:
    """Raises for an NNX module with state: `jax.grad` would change a copy of it, and drop that."""
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:
        return
    for node in jax.tree.leaves(trained, is_leaf=lambda node: isinstance(node, nnx.Module)):
        if isinstance(node, nnx.Module) and jax.tree.leaves(nnx.state(node, nnx.Not(nnx.Param))):
            raise TypeError(
                f"{type(node).__name__} has state besides its parameters, such as BatchNorm's "
                "averages or dropout's keys, and changes to it would be lost. Differentiate the "
                "params of `graphdef, params, state = nnx.split(model, nnx.Param, ...)`, and "
                "return the new state with has_aux=True."
            )


def _with_gradients(params: Any, grads: Any) -> Any:
    """Drops the leaves that have no gradient, as in an Equinox model that was not filtered."""
    try:
        return jax.tree.map(
            lambda g, p: None if g is None else p, grads, params, is_leaf=lambda g: g is None
        )
    except ValueError as error:
        raise ValueError(
            "update got gradients and params of different structures. "
            "Call update(grads, opt_state, params) with the tree that was differentiated."
        ) from error


def _layout(tree: Any) -> set[str]:
    """Names a part and its arrays, with any 16-bit dtype. Shapes change under shard_map."""
    if tree is None:
        return set()
    names = {
        jax.tree_util.keystr(path) + (f" in {leaf.dtype}" if is_narrow(leaf) else " array")
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
    return {"", *names}
