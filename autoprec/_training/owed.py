"""The remainders of weights that go on in float32. The first update adds them to the weights.

They are float32 leaves among the state's remainders. Once paid they are zero, since no update may
change the structure of a state, and `adopt` drops them.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from autoprec._policy.dtypes import BF16, F32, FP16
from autoprec._training import rounding


def amounts(weights: Mapping[str, Any], remainders: Mapping[str, Any]) -> dict[str, jax.Array]:
    """Returns, by name, what each float32 weight lacks of the value that its run had reached."""
    names = [x for x in remainders if x in weights and weights[x].dtype == F32]
    dtypes = {x: [t for t in (BF16, FP16) if _fits(weights[x], t).all()] for x in names}
    was_fp16 = [FP16] in dtypes.values()  # The state does not say which dtype they had.

    def amount(name: str) -> jax.Array:
        if is_pending(remainders[name]):
            return jnp.asarray(remainders[name])
        dtype = FP16 if was_fp16 and FP16 in dtypes[name] else dtypes[name][0]
        exact = rounding.join(weights[name].astype(dtype), jnp.asarray(remainders[name]))
        return exact - weights[name]

    return {x: amount(x) for x in names if dtypes[x] and jnp.any(remainders[x])}


def is_pending(remainders: Any) -> bool:
    return any(x.dtype == F32 for x in jax.tree.leaves(remainders))


def taken(remainders: Any, params: Any) -> tuple[Any, Any]:
    """Returns what is owed to each parameter, or else None, and the ordinary remainders."""

    def due(param: Any, x: Any) -> Any:
        # A weight that has moved since has been paid, even if the state was not kept.
        return jnp.where(_fits(param, BF16) | _fits(param, FP16), x, 0) if is_pending(x) else None

    rest = jax.tree.map(lambda x: optax.MaskedNode() if is_pending(x) else x, remainders)
    has_narrow = any(x.dtype in (BF16, FP16) for x in jax.tree.leaves(params))
    return jax.tree.map(due, params, remainders), rest if has_narrow else None


def paid(tree: Any, due: Any) -> Any:
    """Returns parameters or updates with what is due added."""
    return jax.tree.map(lambda x, more: x if more is None else x + more, tree, due)


def settled(before: Any, after: Any) -> Any:
    """Returns the new remainders in the layout of the old."""
    new = iter(jax.tree.leaves(after))
    return jax.tree.map(lambda x: jnp.zeros_like(x) if is_pending(x) else next(new), before)


def _fits(x: jax.Array, dtype: np.dtype) -> jax.Array:
    return lax.reduce_precision(x, 8, jnp.finfo(dtype).nmant) == x
