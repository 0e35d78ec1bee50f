"""What the masks and biases of one batch leave of each query's row, found as the program runs."""

import copy
import functools
import itertools
import math
import operator
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from autoprec import _jax
from autoprec._facts.layouts import Axis, Block, Span, take
from autoprec._jax import Array
from autoprec._passes.attention import band
from autoprec._passes.attention.roles import Examples, Roles, Side
from autoprec._passes.attention.softmax import Softmax
from autoprec._passes.attention.terms import MASKED, Term
from autoprec._policy import safety
from autoprec._policy.dtypes import F32

# While biases stay within this, a masked key's score is far below that of a visible one.
_ORDINARY = -0.4 * MASKED


class Rows(NamedTuple):
    """What each query sees. An array has size 1 along any other axis that makes no difference.

    Attributes:
        first: The first key that it sees.
        end: One past the last.
        solid: Whether it sees all in between, and its masks add nothing to their scores.
        top: The largest bias on a key that it sees.
        ordinary: Whether it sees a key, and the hidden ones get no weight.
        replaced: Whether it sees none, and its result is as `Softmax.dead` says.
        room: If it sees none, the size below which rounding absorbs its scores, so that its result
            is the mean of the values. Otherwise 0.
    """

    first: Array
    end: Array
    solid: Array
    top: Array
    ordinary: Array
    replaced: Array
    room: Array


class Masks:
    """The masks and biases of one attention.

    Arrays have a dimension for each axis in `order`, and then one for the keys.

    Attributes:
        band: What is known of them for any input.
        hiding: The masks, and the biases that probably do nothing but hide keys.
        biases: The other biases.
    """

    def __init__(self, roles: Roles, softmax: Softmax, order: Sequence[Axis]) -> None:
        self._roles, self._softmax, self._order = roles, softmax, order
        self._terms = [term for term in softmax.terms if term.kind != "factor"]
        self._sides = {id(x): Side(roles, x.atom, x.layout) for x in self._terms}
        self._keys = math.prod(axis.size for axis in roles.keys)
        self.band = band.of_terms(roles, self._terms)
        self._sort(())

    def given(self, moving: Collection[int], order: Sequence[Axis] | None = None) -> "Masks":
        """Returns them for a gradient by these inputs, and perhaps with the axes in a new order."""
        other = copy.copy(self)
        other._order = order or self._order
        other._sort(moving)
        return other

    def _sort(self, moving: Collection[int]) -> None:
        def hides(term: Term) -> bool:
            if term.kind != "bias" or self._roles.constant(term.atom):
                return term.kind != "bias" or self.band.plain
            moves = not self._roles.inputs_of(term.atom).isdisjoint(moving)
            return not moves and self.varying([term]).isdisjoint(self._roles.heads)

        self.hiding = [term for term in self._terms if hides(term)]
        self.biases = [term for term in self._terms if not hides(term)]

    def constant(self, terms: Sequence[Term]) -> bool:
        """Returns whether these terms depend on no input."""
        return all(self._roles.constant(term.atom) for term in terms)

    def varying(self, terms: Sequence[Term]) -> set[Axis]:
        """Returns the axes along which any of these terms differs."""
        return set().union(*(self._sides[id(term)].varying for term in terms))

    @property
    def may_pack(self) -> bool:
        """Whether inputs can pair queries with keys, as document numbers do and padding cannot."""
        roles = self._roles

        def pairs(layout: Any) -> bool:
            axes = {axis for dim in layout for axis in dim}
            return roles.queries in axes and not axes.isdisjoint(roles.keys)

        for plan in (self._sides[id(term)].plan for term in self.hiding):
            compared = (
                results[0]
                for eqn, _, results, _ in plan.steps
                if safety.has(eqn, safety.COMPARES | safety.JUMPS) or eqn.primitive.name == "sub"
                if not any(map(roles.constant, eqn.invars))
            )
            given = (layout for var, layout in plan.sources if not roles.constant(var))
            if any(map(pairs, (*compared, *given))):
                return True
        return self.constant(self.hiding)

    def seen(self, xs: Any, block: Block) -> jax.Array:
        """Returns which keys the `hiding` terms show, within the band."""
        shown = [~term.hides(self._read(term, xs, block)) for term in self.hiding]
        if self.biases and (self.band.first.any() or self.band.end.min() < self._keys):
            shown.append(self.within(self.band.first, self.band.end, block))
        return functools.reduce(operator.and_, shown, self._place() >= 0)

    def within(self, first: np.ndarray, end: np.ndarray, block: Block) -> jax.Array:
        """Returns the mask that shows each query the keys from its `first` to its `end`."""
        shape = [-1 if axis == self._roles.queries else 1 for axis in self._order]
        ends = (take(jnp.int32(x), ((self._roles.queries,),), block) for x in (first, end))
        low, high = (x.reshape(*shape, 1) for x in ends)
        return (low <= self._place()) & (self._place() < high)

    def offsets(self, terms: Sequence[Term], xs: Any, block: Block) -> list[jax.Array]:
        """Returns what each bias among these terms adds to the scores."""
        return [x.offset(self._read(x, xs, block)) for x in terms if x.kind == "bias"]

    def rows(self, xs: Any, block: Block) -> Rows:
        """Returns what each query of a block sees."""
        xs = xs and [lax.stop_gradient(x) if _jax.is_inexact(x) else x for x in xs]
        seen, place = self.seen(xs, block), self._place()
        hiders, biases = (self.offsets(terms, xs, block) for terms in (self.hiding, self.biases))
        first = jnp.where(seen, place, self._keys).min(-1)
        end = jnp.where(seen, place + 1, 0).max(-1)
        exact = functools.reduce(operator.and_, [x == 0 for x in hiders], seen)
        solid = exact.sum(-1, jnp.int32) == end - first
        top, ordinary = jnp.zeros(first.shape, F32), first < end
        if offsets := hiders + biases:
            top = jnp.where(seen, sum(offsets), -jnp.inf).max(-1)
            kept = self._unreplaced(xs, block)
            small = (x.max(-1) < _ORDINARY / len(offsets) for x in kept)
            ordinary = functools.reduce(operator.and_, small, top > -_ORDINARY)
        replaced, room = self._dead(xs, block, biases)
        found = Rows(first, end, solid, top, ordinary, replaced, jnp.where(replaced, 0, room))
        queries = self._roles.queries
        shape = [block.get(axis, axis).size if axis == queries else 1 for axis in self._order]
        return Rows(*(jnp.broadcast_to(x, np.broadcast_shapes(x.shape, shape)) for x in found))

    def rows_in_blocks(self, xs: Any) -> Rows:
        """Returns the same for all queries, and holds no array of queries by keys on the way."""
        queries = self._roles.queries
        return band.in_blocks(queries, functools.partial(self.rows, xs), self._order.index(queries))

    @property
    def may_absorb(self) -> bool:
        """Whether a row may have `room`."""
        added = any(term.kind != "mask" for term in self._terms[self._first_mask :])
        return self._softmax.dead == "mean" and bool(self.hiding) and (added or self._adds)

    @property
    def _adds(self) -> bool:
        return any(term.kind != "mask" for term in self.hiding)

    @property
    def _first_mask(self) -> int:
        kinds = [term.kind for term in self._terms]
        return kinds.index("mask") if "mask" in kinds else len(kinds)

    def _unreplaced(self, xs: Any, block: Block) -> list[jax.Array]:
        """Returns what each bias adds, and 0 where a later mask replaces the sum."""
        found: list[jax.Array] = []
        for term in self._terms:
            values = self._read(term, xs, block)
            if term.kind == "mask":
                found = [jnp.where(term.hides(values), 0, x) for x in found]
            found += [term.offset(values)] * (term.kind == "bias")
        return found

    def probed_window(self) -> int | None:
        """Returns how far back the last query sees, if one integer input counts the positions."""
        roles, inputs = self._roles, self._roles.open.invars
        read = set().union(*(roles.inputs_of(term.atom) for term in self.hiding))
        counting = [i for i in read if inputs[i].aval.dtype.kind == "i" and inputs[i].aval.shape]

        def first_key(counted: int, others: int) -> jax.Array:
            xs = Examples(jnp.full(x.aval.shape, others).astype(x.aval.dtype) for x in inputs)
            long = int(np.argmax(shape := xs[counted].shape))
            xs[counted] = lax.broadcasted_iota(xs[counted].dtype, shape, long)
            seen = self.seen(xs, {roles.queries: Span(roles.queries.size - 1, 1)})
            return jnp.where(seen, self._place(), self._keys).min()

        # The other inputs should hide nothing: they are flags, document numbers or lengths.
        trials = list(itertools.product(counting, (1, self._keys)))
        firsts = _jax.evaluate_now(lambda: [first_key(*x) for x in trials]) if trials else []
        return next((self._keys - 1 - int(x) for x in firsts if 0 < x < self._keys - 1), None)

    def _dead(self, xs: Any, block: Block, biases: Sequence[Array]) -> tuple[Array, Array]:
        """Returns `Rows.replaced` and `Rows.room`."""
        nothing = jnp.zeros((1,) * len(self._order), bool)
        level, least, shown = (jnp.full_like(nothing[..., None], x, F32) for x in (0, np.inf, 1))
        for term in self.hiding:
            values = self._read(term, xs, block)
            offset = term.offset(values)
            level = jnp.where(offset == 0, level, offset) if term.kind == "mask" else level + offset
            shown = jnp.where(offset == 0, shown, 0) if term.kind == "mask" else shown
            least = jnp.where(offset == 0, least, jnp.minimum(least, -offset))
        replaced, high = shown.max(-1) == 0, level.max(-1)
        if self._softmax.dead != "mean":
            return replaced & bool(self._softmax.dead), nothing.astype(F32)
        even = (level.min(-1) == high) & (high <= MASKED) & (high > -np.inf)
        # A bias that comes after a mask is added to the mask's number, which must absorb it.
        later = {id(term) for term in self._terms[self._first_mask :]}
        replaced &= even & later.isdisjoint(map(id, self.biases))
        if not self.may_absorb:
            return replaced, nothing.astype(F32)
        room = least.min(-1) * 2.0**-25 - sum(jnp.abs(x).max(-1) for x in biases)
        return replaced, jnp.where(even & (room > 0), room, 0)

    def _place(self) -> jax.Array:
        return lax.iota(jnp.int32, self._keys).reshape(*[1] * len(self._order), -1)

    def _read(self, term: Term, xs: Any, block: Block) -> jax.Array:
        keys, rank = self._roles.keys, len(self._order)
        x = self._sides[id(term)](xs, [*self._order, *keys], block)
        if math.prod(x.shape[rank:]) > 1:
            x = jnp.broadcast_to(x, (*x.shape[:rank], *(axis.size for axis in keys)))
        return x.reshape(*x.shape[:rank], -1)
