"""Runs an Optax optimizer in float32 on weights and moments that are stored in 16 or 8 bits."""

import dataclasses
import itertools
from typing import Any, TypeAlias

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from autoprec._cast.trees import is_narrow, widen
from autoprec._policy.dtypes import BF16, F32
from autoprec._training import blocks, moments, nnx_modules, rounding

ROUNDINGS = ("kahan", "stochastic", "nearest")
INT8 = np.dtype(np.int8)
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
        elif self.state_dtype == INT8:
            inner = _in_blocks(inner, moments.find(self.inner, wide, inner))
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
        wide = widen(inner) if self.state_dtype == BF16 else blocks.unpacked(inner)
        if self.state_dtype != F32:
            wide = jax.tree.map(_with_spread, inner, wide, is_leaf=_is_whole)
        updates, new = self.inner.update(grads, wide, exact, **extra_args)
        if self.state_dtype == BF16:
            new = jax.tree.map(_store, inner, new, _seeds(inner, rounding.fold_in(seed, 0)))
        elif self.state_dtype == INT8:
            new = packed_like(inner, new, rounding.fold_in(seed, 0))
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


def packed_like(old: optax.OptState, new: optax.OptState, seed: Any) -> optax.OptState:
    """Returns a float32 state with those moments in blocks that are so in `old`."""
    seeds = (rounding.fold_in(seed, i) for i in itertools.count())

    def pack(old: Any, new: Any) -> Any:
        return blocks.packed(new, next(seeds), old) if blocks.is_blocks(old) else new

    return jax.tree.map(pack, old, new, is_leaf=blocks.is_blocks)


def _in_blocks(state: optax.OptState, marks: Any) -> optax.OptState:
    """NNX needs an array in each of its boxes, so the blocks go around those."""

    def pack(node: Any, mark: Any) -> Any:
        sizes = [np.size(x) for x in jax.tree.leaves(node)]
        packs = jax.tree.leaves(mark) == [True] and sizes[0] >= blocks.SMALL
        return blocks.packed(node, np.uint32(0)) if packs else node

    return jax.tree.map(pack, state, marks, is_leaf=nnx_modules.is_variable)


def _is_whole(node: Any) -> bool:
    return _is_centred(node) or blocks.is_blocks(node)


def _is_centred(node: Any) -> bool:
    return type(node).__name__.startswith("ScaleByRStdDev")


def _with_spread(stored: Any, node: Any) -> Any:
    """Centred RMSProp takes the root of `nu - mu**2`, which no rounding may take to zero."""

    def floor(saved: Any, mu: Any, nu: Any) -> Any:
        spread = 2.0**-3 if blocks.is_blocks(saved) else 2.0**-7 * is_narrow(saved)
        return jax.tree.map(
            lambda m, n: jnp.maximum(n, (1 + spread) * m**2) if spread else n, mu, nu
        )

    if not _is_centred(node):
        return node
    return node._replace(
        nu=jax.tree.map(floor, stored.nu, node.mu, node.nu, is_leaf=blocks.is_blocks)
    )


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
