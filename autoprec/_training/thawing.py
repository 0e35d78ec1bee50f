"""Lets Adam and its kin take in a layer that was frozen.

Its moments start at zero, and the one count says that they need no correction any more. The first
steps would be over six times too large. So the count starts again, and the other layers' moments
shrink by as much as the correction grows, which leaves their steps as they were.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from autoprec._cast.trees import widen
from autoprec._training import probing

_GRADIENT = 2.0**-6  # Below any clipping.
_COUNT = 10  # Enough for the other layers to keep an average, and too few to harm a fresh one.


def restarted(inner: Any, params: Any, fresh: optax.OptState, state: optax.OptState) -> Any:
    """Returns `state` with the count restarted in each Adam that holds a moment of `fresh`."""
    new = set(map(id, jax.tree.leaves(fresh)))

    def factored(node: Any) -> Any:
        """Adafactor's decay grows with its count, from 0 in the first step."""
        thaws = is_factored(node) and new & {*map(id, jax.tree.leaves(node))}
        return node._replace(count=jax.tree.map(jnp.zeros_like, node.count)) if thaws else node

    def is_factored(node: Any) -> bool:
        return isinstance(node, optax.FactoredState)

    state = jax.tree.map(factored, state, is_leaf=is_factored)
    for index, adam in enumerate(_adams(state)):
        moments = [k for k, x in adam._asdict().items() if new & {*map(id, jax.tree.leaves(x))}]
        if "nu" in moments and _first(adam.count) > _COUNT:
            with probing.aside():
                decays = _decays(inner, params, state, index, moments)
            state = _edited(state, index, functools.partial(_restarted, decays))
    return state


def _decays(
    inner: Any, params: Any, state: Any, index: int, moments: Sequence[str]
) -> dict[str, float]:
    """Returns the decay that each moment is corrected for, having checked that the steps stay."""
    params, state = widen((probing.small(params, 0), probing.small(state, 0, keep_scalars=True)))

    def step(ones: Sequence[str], gradient: float, then: Callable[[Any], Any] | None = None) -> Any:
        def filled(adam: Any) -> Any:
            adam = adam._replace(**{x: probing.small(getattr(adam, x), _steady(x)) for x in ones})
            return then(adam) if then else adam

        grads = probing.small(params, gradient)
        updates, new = inner.update(grads, _edited(state, index, filled), params, value=1.0)
        return jax.tree.leaves(updates), _adams(new)[index]

    rates = [_first(getattr(step([x], 0)[1], x)) / _steady(x) for x in moments]
    before = step(moments, _GRADIENT)[0]

    def change(decays: Mapping[str, float]) -> float:
        after = step(moments, _GRADIENT, functools.partial(_restarted, decays))[0]
        pairs = zip(after, before, strict=True)
        return max(float(jnp.nan_to_num(abs(a / b - 1)).max(initial=0)) for a, b in pairs)

    # A moment that is not corrected, as Adamax's second, stays as it is.
    choices = itertools.product(*((rate, 0) if rate < 1 else (0,) for rate in rates))
    best = min((dict(zip(moments, x, strict=True)) for x in choices), key=change)
    if change(best) < 0.1:
        return best
    raise ValueError(
        "Cannot adopt this state: a layer that was frozen would take steps several times too "
        "large, and this optimizer's step count cannot start again. Start from tx.init(params)."
    )


def _restarted(decays: Mapping[str, float], adam: Any) -> Any:
    steps = _COUNT if len(decays) > 1 else 1  # With no momentum, a first step is taken whole.

    def shrunk(name: str, decay: float) -> Any:
        factor = (1 - decay**steps) / (1 - decay ** _first(adam.count))
        return jax.tree.map(lambda x: (widen(x) * factor).astype(x.dtype), getattr(adam, name))

    count = jax.tree.map(lambda x: x * 0 + steps, adam.count)
    return adam._replace(count=count, **{name: shrunk(name, x) for name, x in decays.items()})


def _steady(name: str) -> float:
    """Returns the value of a moment after many steps with one gradient."""
    return _GRADIENT**2 if name.startswith("nu") else _GRADIENT


def _adams(state: Any) -> list[Any]:
    """Returns the parts of a state that keep a second moment beside a count."""

    def is_adam(node: Any) -> bool:
        return {"count", "nu"} <= {*getattr(node, "_fields", ())}

    return list(filter(is_adam, jax.tree.leaves(state, is_adam)))


def _edited(state: Any, index: int, edit: Callable[[Any], Any]) -> Any:
    """Returns the state with one of its Adams changed."""
    adam = _adams(state)[index]
    return jax.tree.map(lambda x: edit(x) if x is adam else x, state, is_leaf=lambda x: x is adam)


def _first(tree: Any) -> float:
    return float(jax.tree.leaves(tree)[0].max())
