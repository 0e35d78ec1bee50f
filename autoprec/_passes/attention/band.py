"""The keys that a query may see whatever the inputs are, as under a causal mask or a window."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from autoprec import _jax
from autoprec._facts import diagonals, ranges
from autoprec._facts.layouts import Axis, Block, Span
from autoprec._passes.attention.roles import Roles, Side
from autoprec._passes.attention.terms import MASKED, Term

_ROWS = 256


class Band(NamedTuple):
    """The keys that the constant parts of the masks and biases leave visible.

    Attributes:
        first: For each query, a key before which none is.
        end: For each query, a key from which on none is.
        full: Whether every key in between is.
        plain: Whether the constant biases do nothing but hide keys.
    """

    first: np.ndarray
    end: np.ndarray
    full: bool
    plain: bool


class Reach(NamedTuple):
    """How many keys before and after its own place a query sees. None sets no limit."""

    left: int | None = None
    right: int | None = None

    def band(self, queries: int, keys: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns each query's first key and its end."""
        place = np.arange(queries)
        first = place * 0 if self.left is None else np.maximum(place - self.left, 0)
        end = place * 0 + keys if self.right is None else np.minimum(place + self.right + 1, keys)
        return first, end


def reach_of(band: Band, keys: int) -> Reach:
    """Returns the least reach that takes in a band. Queries and keys must be equally many."""
    place = np.arange(len(band.first))
    if len(place) != keys:
        return Reach()
    left, right = (max(int(x.max()), 0) for x in (place - band.first, band.end - 1 - place))
    return Reach(*(x if x < keys - 1 else None for x in (left, right)))


def of_terms(roles: Roles, terms: Sequence[Term]) -> Band:
    """Evaluates the terms' constant parts: once for each diagonal if that is enough."""
    queries, keys, count = roles.queries, roles.keys[0], np.prod([a.size for a in roles.keys])
    order = [*roles.others, queries, keys]
    first, end = np.zeros(queries.size, int), np.full(queries.size, count)
    if roles.keys[1:]:
        return Band(first, end, full=not terms, plain=not terms)
    constants = [(x, Side(roles, x.atom, x.layout)) for x in terms if roles.constant(x.atom)]
    bounds = [x for term in terms if (x := _bound(roles, term)) and queries in x.varying]
    if not constants and not bounds:
        return Band(first, end, full=True, plain=True)

    def evaluated(block: Block) -> tuple[jax.Array, jax.Array]:
        """Returns which keys are seen, and whether the biases only hide the others."""
        values = [(term, side(None, order, block)) for term, side in constants]
        shown = [~term.hides(x) for term, x in values] + [x(None, order, block) for x in bounds]
        sizes = (block.get(axis, axis).size for axis in (queries, keys))
        seen = functools.reduce(operator.and_, shown)
        seen = jnp.broadcast_to(seen, (*seen.shape[:-2], *sizes))
        offsets = (term.offset(x) for term, x in values if term.kind == "bias")
        plain = [jnp.where(seen, x == 0, (x == 0) | (x <= MASKED)).all() for x in offsets]
        return seen, jnp.array(plain, bool).all()

    sides = [side for _, side in constants] + bounds
    if all(diagonals.are_constant(x.plan, queries, keys) for x in sides):
        edges = ({axis: Span(0, 1)} for axis in (keys, queries))
        (column, plain), (row, too) = _jax.evaluate_now(lambda: list(map(evaluated, edges)))
        first, end, full = diagonals.extents(column[..., 0], row[..., 0, :])
        return Band(first, end, full, bool(plain & too))

    def rows(block: Block) -> list[jax.Array]:
        seen, plain = evaluated(block)
        place = lax.broadcasted_iota(jnp.int32, seen.shape, seen.ndim - 1)
        others = tuple(range(seen.ndim - 2))
        low = jnp.where(seen, place, keys.size).min(-1).min(others)
        high = jnp.where(seen, place + 1, 0).max(-1).max(others)
        return [low, high, seen.sum(-1).min(others) == high - low, jnp.full(low.shape, plain)]

    first, end, full, plain = _jax.evaluate_now(lambda: in_blocks(queries, rows, 0))
    return Band(first, end, bool(full.all()), bool(plain.all()))


def in_blocks(queries: Axis, fn: Callable[[Block], Any], dim: int) -> Any:
    """Returns `fn` of all queries, a few at a time. Its arrays have them along `dim`."""
    size = min(_ROWS, queries.size)
    count, rest = divmod(queries.size, size)
    stacks = lax.map(lambda i: fn({queries: Span(i * size, size)}), jnp.arange(count))

    def joined(stack: jax.Array, *last: jax.Array) -> jax.Array:
        x = jnp.moveaxis(stack, 0, dim)
        x = x.reshape(*x.shape[:dim], count * size, *x.shape[dim + 2 :])
        return jnp.concatenate([x, *last], dim)

    tail = [fn({queries: Span(count * size, rest)})] if rest else []
    return jax.tree.map(joined, stacks, *tail)


def _bound(roles: Roles, term: Term) -> Side | None:
    """Returns a constant mask that shows every key that a term of the inputs may show."""

    def may_show(found: ranges.Range) -> jax.Array:
        return ~(term.hides(found.low) & term.hides(found.high))

    jaxpr = None if roles.constant(term.atom) else ranges.program(roles.jaxpr, term.atom, may_show)
    return jaxpr and Side(roles, _jax.split_closed(jaxpr)[0].outvars[0], term.layout, jaxpr)
