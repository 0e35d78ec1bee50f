"""Small operations on trees of arrays."""

import contextlib
import functools
import numbers
from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax

from autoprec._blocks.context import autocast


def all_finite(tree: chex.ArrayTree) -> jax.Array:
    """Returns whether no array in `tree` holds an inf or a NaN."""
    floats = (x for x in jax.tree.leaves(tree) if jnp.issubdtype(jnp.result_type(x), jnp.inexact))
    return functools.reduce(jnp.logical_and, (jnp.isfinite(x).all() for x in floats), jnp.bool(1))


def select(condition: jax.Array, if_true: chex.ArrayTree, if_false: chex.ArrayTree) -> Any:
    """Picks one of two trees. Unlike a product with zero, this leaves no NaN behind."""
    return jax.tree.map(functools.partial(jnp.where, condition), if_true, if_false)


def find_nodes(tree: Any, kind: type | tuple[type, ...]) -> list[Any]:
    """Returns the outermost nodes of `tree` that are instances of `kind`."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def trained_part(params: optax.Params) -> optax.Params:
    """Returns the part of `params` that has gradients."""
    return params.fast if isinstance(params, optax.LookaheadParams) else params


def no_change(like: chex.ArrayTree) -> optax.Updates:
    """Returns updates that leave every bit alone. Adding +0.0 would change a weight of -0.0."""
    return jax.tree.map(lambda x: jnp.full_like(x, -0.0), like)


def check_count(name: str, value: Any, fix: str) -> None:
    """Raises an error that ends in `fix` unless `value` is a positive int32."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name}={value!r} is not an int. {fix}")
    if not 1 <= int(value) < 2**31:
        raise ValueError(f"{name}={value} is not between 1 and 2**31 - 1. {fix}")


def as_written() -> contextlib.AbstractContextManager[Any]:
    """Returns a block in which our own arithmetic is safe from a surrounding autocast."""
    return autocast(enabled=False)
