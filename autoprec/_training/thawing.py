"""Lets Adam take in a layer that was frozen.

Its moments start at zero, and Adam's one count says that they need no correction any more. The
first steps would be over six times too large. So the count starts again, and the other layers'
moments shrink by as much as the correction grows, which leaves their steps as they were.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from autoprec._cast.trees import widen
from autoprec._training import probing
from autoprec._training.arrays import find_nodes

_ADAMS = optax.ScaleByAdamState, optax.ScaleByAmsgradState, optax.ScaleByBeliefState
_COUNT = 10  # Enough for the other layers to keep an average, and too few to harm a fresh one.


def restarted(inner: Any, params: Any, fresh: optax.OptState, state: optax.OptState) -> Any:
    """Returns `state` with the count restarted in each Adam that holds a moment of `fresh`."""
    new = set(map(id, jax.tree.leaves(fresh)))
    for index, adam in enumerate(find_nodes(state, _ADAMS)):
        if new.intersection(map(id, jax.tree.leaves(adam.nu))) and _count(adam) > _COUNT:
            with probing.aside():
                rates = _decays(inner, params, state, index)
            state = _edited(state, index, functools.partial(_restarted, *rates))
    return state


def _decays(inner: Any, params: Any, state: Any, index: int) -> tuple[float, float]:
    """Returns the decays that one Adam corrects for, having checked that they keep its steps."""
    params, state = widen((probing.small(params, 0), probing.small(state, 0, keep_scalars=True)))

    def step(mu: float, nu: float, then: Callable[[Any], Any] = lambda adam: adam) -> Any:
        def filled(adam: Any) -> Any:
            return then(adam._replace(mu=probing.small(adam.mu, mu), nu=probing.small(adam.nu, nu)))

        updates, new = inner.update(params, _edited(state, index, filled), params, value=1.0)
        return jax.tree.leaves(updates), find_nodes(new, _ADAMS)[index]

    first, second = _first(step(1, 0)[1].mu), _first(step(0, 1)[1].nu)
    # Adamax corrects only its first moment.
    for rates in ((first, second), (first, 0)) if second < 1 else ():
        after = step(1, 1, functools.partial(_restarted, *rates))[0]
        if all(jnp.allclose(a, b, 0.1, 0) for a, b in zip(after, step(1, 1)[0], strict=True)):
            return rates
    raise ValueError(
        "Cannot adopt this state: a layer that was frozen would take steps several times too "
        "large, and this optimizer's step count cannot start again. Start from tx.init(params)."
    )


def _restarted(first: float, second: float, adam: Any) -> Any:
    def shrunk(moments: Any, decay: float) -> Any:
        factor = (1 - decay**_COUNT) / (1 - decay ** _count(adam))
        return jax.tree.map(lambda x: (widen(x) * factor).astype(x.dtype), moments)

    count = jax.tree.map(lambda x: x * 0 + _COUNT, adam.count)
    return adam._replace(count=count, mu=shrunk(adam.mu, first), nu=shrunk(adam.nu, second))


def _edited(state: Any, index: int, edit: Callable[[Any], Any]) -> Any:
    """Returns the state with one of its Adams changed."""
    adam = find_nodes(state, _ADAMS)[index]
    return jax.tree.map(lambda x: edit(x) if x is adam else x, state, is_leaf=lambda x: x is adam)


def _count(adam: Any) -> int:
    return int(_first(adam.count))


def _first(tree: Any) -> float:
    return float(jax.tree.leaves(tree)[0].max())
