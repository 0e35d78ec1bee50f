"""Runs an Optax optimizer in float32 on weights and moments that are stored in 16 bits."""

import dataclasses
from typing import Any, TypeAlias

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from autoprec._cast.trees import is_narrow, widen
from autoprec._policy.dtypes import BF16, F32
from autoprec._training import moments, rounding

ROUNDINGS = ("kahan", "stochastic", "nearest")
_CONSTANT = 64  # No table of coefficients is longer.


# Shaped like the parameters: int16 where a weight is compensated, and a MaskedNode elsewhere.
# If no parameter has 16 bits, it is None as a whole.
Remainders: TypeAlias = Any


@dataclasses.dataclass(frozen=True)
class Storage:
    """An optimizer, how its steps are rounded into 16-bit weights, and how its moments are kept."""

    inner: optax.GradientTransformationExtraArgs
    rounding: str
    state_dtype: np.dtype

    def init(self, params: optax.Params) -> tuple[optax.OptState, Remainders]:
        """Returns the inner optimizer's state, and the remainders of 16-bit weights."""
        leaves = jax.tree.leaves(params)
        wide = widen(params)
        inner = self.inner.init(wide)
        if self.state_dtype == BF16:
            marks = moments.find(self.inner, wide, inner)
            inner = jax.tree.map(lambda x, mark: x.astype(BF16) if mark else x, inner, marks)
        # optax.tree_map_params finds the per-parameter state by passing a tree with no leaves.
        if leaves and not any(map(is_narrow, leaves)):
            return inner, None
        return inner, jax.tree.map(self._first_remainder, params)

    def step(
        self,
        grads: optax.Updates,
        inner: optax.OptState,
        remainders: Remainders,
        params: optax.Params | None,
        seed: jax.Array,
        extra_args: dict[str, Any],
    ) -> tuple[optax.Updates, optax.OptState, Remainders]:
        """Returns the updates, the inner state and the remainders."""
        exact = params if remainders is None else jax.tree.map(_join, params, remainders)
        wide = widen(inner) if self.state_dtype == BF16 else inner
        updates, new = self.inner.update(grads, wide, exact, **extra_args)
        if self.state_dtype == BF16:
            new = jax.tree.map(_store, inner, new, _seeds(inner, rounding.fold_in(seed, 0)))
        if remainders is not None:
            seeds = _seeds(params, rounding.fold_in(seed, 1))
            pairs = jax.tree.map(self._round_step, params, exact, updates, seeds)
            updates = jax.tree.map(lambda _, pair: pair[0], params, pairs)
            remainders = jax.tree.map(lambda _, pair: pair[1], params, pairs)
        return widen(updates), new, remainders

    def rounds(self, params: optax.Params | None) -> bool:
        """Returns whether updates are made to land exactly on 16-bit values."""
        return self.rounding != "nearest" and any(map(is_narrow, jax.tree.leaves(params)))

    def upgrade(self, inner: optax.OptState, expected: optax.OptState, params: Any) -> Any:
        """Widens what versions 0.1 and 0.2 stored in bfloat16 with the moments, and is none."""
        leaves, structure = jax.tree.flatten(inner)
        wanted = jax.tree.leaves(expected)
        if self.state_dtype != BF16 or len(leaves) != len(wanted):
            return inner
        leaves = [widen(x) if y.dtype == F32 else x for x, y in zip(leaves, wanted, strict=True)]
        # A constant, such as Muon's coefficients, gets its digits back. Orbax may have widened it.
        small = [i for i, x in enumerate(wanted) if x.dtype == F32 and 1 < x.size <= _CONSTANT]
        blank = jax.tree.map(jnp.zeros_like, widen(params)) if small else None
        first = jax.tree.leaves(self.inner.init(blank)) if small else []
        for i in small:
            was_rounded = (lax.reduce_precision(first[i], 8, 7) == leaves[i]).all()
            leaves[i] = jnp.where(was_rounded, first[i], leaves[i])
        return jax.tree.unflatten(structure, leaves)

    def _first_remainder(self, param: Any) -> Any:
        compensated = self.rounding == "kahan" and is_narrow(param)
        return jnp.zeros_like(param, jnp.int16) if compensated else optax.MaskedNode()

    def _round_step(
        self, param: Any, exact: jax.Array, update: jax.Array, seed: jax.Array
    ) -> tuple[jax.Array, Any]:
        """Returns the float32 update that lands on a 16-bit value, and what is left over."""
        if not is_narrow(param) or self.rounding == "nearest":
            return update, optax.MaskedNode()
        target = exact + update.astype(F32)
        if self.rounding == "kahan":
            rounded, remainder = rounding.split(target, param.dtype)
        else:
            rounded, remainder = rounding.stochastic(target, param.dtype, seed), optax.MaskedNode()
        return rounded - param.astype(F32), remainder


def _join(param: Any, remainder: Any) -> Any:
    masked = isinstance(remainder, optax.MaskedNode)
    return widen(param) if masked else rounding.join(param, remainder)


def _store(old: Any, new: Any, seed: jax.Array) -> Any:
    """Rounds a moment stochastically. To nearest, a decay of 0.999 would never change it."""
    if not is_narrow(old):
        return new
    return rounding.stochastic(new.astype(F32), old.dtype, seed).astype(old.dtype)


def _seeds(tree: chex.ArrayTree, seed: jax.Array) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    seeds = (rounding.fold_in(seed, i) if is_narrow(x) else None for i, x in enumerate(leaves))
    return jax.tree.unflatten(structure, seeds)
