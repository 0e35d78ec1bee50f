"""Clear errors for arguments that don't belong together."""

import difflib
from collections.abc import Iterable
from typing import Any

import jax
import optax

from autoprec._cast.trees import is_narrow
from autoprec._training.state import ADOPT, OptimizerState

# The parts of the state, and what decides the layout of each.
_PARTS = {
    "window": "accumulate= or trainable=",
    "remainders": "rounding=, trainable= or dtypes of the parameters",
    "inner": "inner optimizer, state_dtype=, trainable= or parameters",
}


def check_is_state(state: Any) -> None:
    """Raises unless `state` is that of some `autoprec.optimizer`."""
    if not isinstance(state, OptimizerState):
        raise TypeError(
            f"update got a {type(state).__name__} where the state of autoprec.optimizer belongs. "
            "Call update(grads, opt_state, params) with what this optimizer's init returned, and "
            f"restore a checkpoint with that as its target. {ADOPT}"
        )


def check_params(grads: Any, state: OptimizerState, params: Any) -> optax.Params | None:
    """Returns the `params` that have gradients. An Equinox model may have other leaves."""
    if params is None and state.remainders is not None and jax.tree.leaves(grads):
        raise ValueError(
            "update got no params, and needs them to round a step into 16-bit weights. "
            "Call update(grads, opt_state, params)."
        )
    if params is None or isinstance(params, optax.LookaheadParams):
        return params
    try:
        return jax.tree.map(
            lambda g, p: None if g is None else p, grads, params, is_leaf=lambda g: g is None
        )
    except ValueError as error:
        raise ValueError(
            "update got gradients and params of different structures. "
            "Call update(grads, opt_state, params) with the tree that was differentiated."
        ) from error


def check_layout(state: OptimizerState, expected: OptimizerState) -> None:
    """Raises unless `state` has the parts and the 16-bit arrays that `expected` has."""
    if state.remainders is not None and expected.remainders is None:
        raise ValueError(
            "opt_state was made for 16-bit parameters, and these have none. Apply updates with "
            "optax.apply_updates: eqx.apply_updates, or a plain sum, promotes weights to float32. "
            "To go on in float32, convert the state with autoprec.adopt(tx, opt_state, params)."
        )
    for part, cause in _PARTS.items():
        wanted, found = (_layout(getattr(each, part)) for each in (expected, state))
        if wanted != found:
            detail = min(wanted ^ found)
            raise ValueError(
                f"opt_state comes from another optimizer: it "
                f"{'lacks' if detail in wanted else 'has an unexpected'} {part}{detail}. "
                f"It was made with a different {cause}. Use the settings that made it, or convert "
                "it with autoprec.adopt(tx, opt_state, params)."
            )


def check_extra_args(names: Iterable[str]) -> None:
    """Optax ignores keywords that it doesn't know, so a misspelt `weight` would go unnoticed."""
    if close := difflib.get_close_matches("weight", list(names), n=1, cutoff=0.8):
        raise TypeError(f"update got {close[0]}=. A micro-batch's weight is passed as weight=.")


def _layout(tree: Any) -> set[str]:
    """Names a part and its arrays, with any 16-bit dtype. Shapes change under shard_map."""
    if tree is None:
        return set()
    names = {
        jax.tree_util.keystr(path) + (f" in {leaf.dtype}" if is_narrow(leaf) else " array")
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
    return {"", *names}
