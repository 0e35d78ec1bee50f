"""Which keys each query sees: by value where that is constant, and else as the program runs."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from autoprec import _jax
from autoprec._facts import diagonals
from autoprec._facts.layouts import Axis, Block, Span
from autoprec._jax import Literal
from autoprec._passes.attention.roles import Roles, Side
from autoprec._passes.attention.softmax import MASKED, MOVES, Softmax, Term
from autoprec._policy import safety

# While biases stay within this, a masked key's score is far below that of a visible one.
_ORDINARY = -0.4 * MASKED
_ROWS = 256


class Band(NamedTuple):
    """The keys that the constant masks and biases leave visible.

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


class Masks:
    """The masks and biases of one attention. Arrays have a dimension for each axis in `order`."""

    def __init__(self, roles: Roles, softmax: Softmax, order: Sequence[Axis]) -> None:
        self._roles, self._order = roles, order
        self.masks, self.biases = (
            [term for term in softmax.terms if term.kind == kind] for kind in ("mask", "bias")
        )

    def constant(self, terms: Sequence[Term]) -> bool:
        """Returns whether these terms depend on no input."""
        return all(self._roles.constant(term.atom) for term in terms)

    def visible(self, xs: Any, block: Block) -> jax.Array:
        """Returns where every mask shows a key."""
        shown = (self._read(term, xs, block) == term.shows for term in self.masks)
        return functools.reduce(operator.and_, shown, jnp.ones((1,) * len(self._order), bool))

    def offsets(self, xs: Any, block: Block) -> list[jax.Array]:
        """Returns what each bias adds to the scores."""
        return [self._offset(term, xs, block) for term in self.biases]

    def top(self, visible: jax.Array, offsets: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
        """Returns each row's largest bias on a visible key, and whether the row is ordinary.

        An ordinary row gives hidden keys no weight. What any other gives depends on just how the
        program masks it, so only the program's own ops can say.
        """
        total = lax.stop_gradient(sum(offsets, jnp.zeros((), jnp.float32)))
        top = jnp.where(visible, total, -jnp.inf).max(-1, keepdims=True)
        small = (x.max(-1, keepdims=True) < _ORDINARY / len(offsets) for x in offsets)
        return top, functools.reduce(operator.and_, small, top > -_ORDINARY)

    def ordinary(self, xs: Any) -> Any:
        """Returns whether every row is ordinary: a `bool` if that depends on no input."""

        def check(xs: Any) -> jax.Array:
            def rows(block: Block) -> jax.Array:
                return self.top(self.visible(xs, block), self.offsets(xs, block))[1].all()

            return self._by_rows(rows)[0].all()

        if not self.constant([*self.masks, *self.biases]):
            return check(xs)
        if self.band.full and self.band.plain:
            return bool(np.all(self.band.first < self.band.end))
        return bool(_jax.evaluate_now(lambda: check(None)))

    @functools.cached_property
    def band(self) -> Band:
        """Evaluates the constant masks and biases: once for each diagonal if that is enough."""
        roles, [keys] = self._roles, self._roles.keys
        biases = [term for term in self.biases if roles.constant(term.atom)]
        bounds = [(bound, term.shows) for term in self.masks if (bound := _bound(roles, term))]
        first, end = np.zeros(roles.queries.size, int), np.full(roles.queries.size, keys.size)
        if not biases and not bounds:
            return Band(first, end, full=True, plain=True)

        def evaluated(block: Block) -> tuple[jax.Array, jax.Array]:
            """Returns which keys are seen, and whether the biases only hide the others."""
            offsets = [self._offset(term, None, block) for term in biases]
            shown = [bound(None, self._order, block) == shows for bound, shows in bounds]
            seen = functools.reduce(operator.and_, shown + [~(x <= MASKED) for x in offsets])
            sizes = (block.get(axis, axis).size for axis in (roles.queries, keys))
            seen = jnp.broadcast_to(seen, (*seen.shape[:-2], *sizes))
            return seen, jnp.array(
                [jnp.where(seen, x == 0, x <= 0).all() for x in offsets], bool
            ).all()

        operands = [x for x, _ in bounds] + [Side(roles, x.atom, x.layout) for x in biases]
        if all(diagonals.are_constant(x.plan, roles.queries, keys) for x in operands):
            edges = ({axis: Span(0, 1)} for axis in (keys, roles.queries))
            (column, plain), (row, too) = _jax.evaluate_now(lambda: list(map(evaluated, edges)))
            first, end, full = diagonals.extents(column[..., 0], row[..., 0, :])
            return Band(first, end, full, bool(plain & too))

        def rows(block: Block) -> list[jax.Array]:
            seen, plain = evaluated(block)
            place = lax.broadcasted_iota(jnp.int32, seen.shape, seen.ndim - 1)
            others = tuple(range(seen.ndim - 2))
            return [
                jnp.where(seen, place, keys.size).min(-1).min(others),
                jnp.where(seen, place + 1, 0).max(-1).max(others),
                seen.sum(-1).min(others),
                plain,
            ]

        (low, high, count, plain), starts = _jax.evaluate_now(lambda: self._by_rows(rows))
        places = starts[:, None] + np.arange(low.shape[1])
        first[places], end[places] = low, high
        return Band(first, end, bool(np.all(count == high - low)), bool(plain.all()))

    def _read(self, term: Term, xs: Any, block: Block) -> jax.Array:
        return Side(self._roles, term.atom, term.layout)(xs, self._order, block)

    def _offset(self, term: Term, xs: Any, block: Block) -> jax.Array:
        return self._read(term, xs, block).astype(jnp.float32) * term.number

    def _by_rows(self, fn: Callable[[Block], Any]) -> tuple[Any, jax.Array]:
        """Returns `fn` of each block of queries, stacked, and their starts. Two may overlap."""
        queries = self._roles.queries
        size = min(_ROWS, queries.size)
        starts = jnp.minimum(jnp.arange(0, queries.size, size), queries.size - size)
        return lax.map(lambda start: fn({queries: Span(start, size)}), starts), starts


def _bound(roles: Roles, term: Term) -> Side | None:
    """Returns a constant mask that shows every key that `term` may show, if it has such a part.

    That is `causal` in `causal & padding`. Each other operand of a conjunction is left out.
    """
    if roles.constant(term.atom):
        return Side(roles, term.atom, term.layout)
    loose: set[Any] = set()  # The values that have such a part.
    eqns = []
    for eqn in _jax.needed(roles.open.eqns, [term.atom]):
        name, [out, *_] = eqn.primitive.name, eqn.outvars
        known = [x for x in eqn.invars if roles.constant(x) or x in loose]
        zero = name == "ne" and isinstance(eqn.invars[1], Literal) and not np.any(eqn.invars[1].val)
        joins = name == "and" and out.aval.dtype == np.bool_
        if joins and len(known) == 1:
            dims = {"shape": out.aval.shape, "broadcast_dimensions": (*range(known[0].aval.ndim),)}
            eqn = eqn.replace(known, [out], lax.broadcast_in_dim_p, dims | {"sharding": None})
        passes = joins or zero or safety.has(eqn, MOVES) or name == "convert_element_type"
        if passes and len(known) == len(eqn.invars):
            loose.update(eqn.outvars)
        eqns.append(eqn)
    if not term.shows or term.atom not in loose:
        return None
    return Side(roles, term.atom, term.layout, _jax.with_eqns(roles.jaxpr, eqns))
