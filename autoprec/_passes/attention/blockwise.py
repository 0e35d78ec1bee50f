"""Runs the program's own ops on a block of queries at a time, and again in the backward pass."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from autoprec import _jax
from autoprec._cast.trees import widen
from autoprec._facts import axes
from autoprec._facts.layouts import Axis, Block, Layout, Span, axes_of, put, take
from autoprec._formats import flat
from autoprec._jax import Array, DType, Eqn, Some, is_inexact
from autoprec._passes.attention.roles import Roles
from autoprec._passes.attention.softmax import Softmax
from autoprec._policy.dtypes import F32

ROWS = 128  # Fewer queries than this make a matmul slow.
_CPU_SCORES, _SCORES = 2**18, 2**25  # In one block: what fits a core's cache, or fills a GPU.
_RANGES = 8  # Each range of keys is a program of its own to compile.

ByRow = tuple[Array, Layout]


class Extents(NamedTuple):
    """The keys that each query needs: NumPy arrays by query, or traced ones with a `layout`."""

    first: Array
    end: Array
    layout: Layout | None = None


class _Loop(NamedTuple):
    """Blocks of one shape: each axis in `steps` goes through `count` spans from its first."""

    steps: dict[Axis, tuple[Span, int]]

    def block(self, index: Any) -> Block:
        block = {}
        for axis, (span, count) in reversed(self.steps.items()):
            block[axis] = span
            if count > 1:
                start = span.start + lax.rem(index, jnp.int32(count)) * span.size
                block[axis], index = Span(start, span.size), lax.div(index, jnp.int32(count))
        return block

    def run(self, body: Callable[[Any, Block], Any], carry: Any) -> Any:
        if not self.steps:
            return body(carry, {})
        indices = lax.iota(jnp.int32, math.prod(count for _, count in self.steps.values()))
        return lax.scan(lambda x, i: (body(x, self.block(i)), None), carry, indices)[0]


class Blockwise:
    """One way to cut an attention into blocks."""

    def __init__(
        self,
        roles: Roles,
        softmax: Softmax,
        dtype: DType,
        target: _jax.Hardware | None = None,
        *,
        extents: Extents | None = None,
        only: ByRow | None = None,
        whole: bool = False,
    ) -> None:
        """Cuts the queries, and other axes too if `target` says that none can be sharded.

        Args:
            roles: The attention.
            softmax: What it computes.
            dtype: That of its result.
            target: Where it runs.
            extents: Keys beyond these are left out.
            only: Blocks without any of these rows are left out. They are rare, so blocks are small.
            whole: Whether to cut nothing, and let the compiler keep the scores for the gradient.
        """
        self._roles, self._layout = roles, roles.flow.layouts[roles.result]
        self._softmax, self._only, self._whole = softmax, only, whole
        self._bind = functools.partial(flat.bound, roles.bind) if flat.suits(target) else roles.bind
        self._aval = roles.result.aval.update(dtype=dtype, weak_type=False)
        self._extents = extents if extents and extents.layout else None
        self._outer, self._loops = _Loop({}), [_Loop({})]
        if not whole:
            self._outer, self._loops = _loops(roles, target, extents, 4 if only else 1)
        cut = {axis for loop in (self._outer, *self._loops) for axis in loop.steps}
        cut.update(roles.keys if self._extents else ())
        self._wanted = [(roles.result, self._layout), *statistics(roles, softmax)]
        self._plan = axes.Plan(roles.jaxpr, self._wanted, cut, roles.flow.layouts)

    def forward(self, *xs: Array, saves: bool = False) -> list[jax.Array]:
        """Returns the attention's result, and if it `saves` the `statistics`.

        Without a target, any transformation can go through this.
        """
        sources, wanted = (
            self._plan.prepare(xs, self._roles.bind),
            self._wanted[: 3 if saves else 1],
        )
        avals = [
            self._aval,
            *(var.aval.update(dtype=F32, weak_type=False) for var, _ in wanted[1:]),
        ]
        layouts = [layout for _, layout in wanted]

        def pieces(block: Block) -> list[jax.Array]:
            def run(*sources: Any) -> list[jax.Array]:
                found = self._run(self._plan.take(sources, block), block)
                return [x.astype(aval.dtype) for x, aval in zip(found, avals, strict=False)]

            return jax.checkpoint(run, prevent_cse=False)(*sources)

        def body(outer: Block, outs: list[jax.Array], inner: Block) -> list[jax.Array]:
            blocks = [{**outer, **inner}] * len(outs)
            skipped = list(map(_jax.zeros, map(axes.block_aval, avals, layouts, blocks)))
            return list(
                map(put, outs, self._if_needed(pieces, blocks[0], skipped), layouts, blocks)
            )

        return self._outer.run(functools.partial(self._inner, body), list(map(_jax.zeros, avals)))

    def backward(
        self,
        moving: Sequence[int],
        xs: Sequence[Array],
        cotangent: Array,
        saved: Sequence[Array] = (),
    ) -> Some:
        """Returns the gradients of the `moving` inputs, summed over the blocks in float32.

        Given all that `forward` has `saved`, no row is reduced again.
        """
        roles, plan = self._roles, self._plan
        live = {
            i: layout
            for i, (var, layout) in enumerate(plan.sources)
            if is_inexact(var.aval) and roles.inputs_of(var) & set(moving)
        }
        # Most gradients are complete once an outer block is, so only the others stay wide.
        shared = {i for i, x in live.items() if not set(self._outer.steps) <= set(axes_of(x))}

        def prepare(moved: Some) -> tuple[Some, list[Array]]:
            sources = plan.prepare(_jax.swapped(xs, moved), roles.bind)
            return {i: widen(sources[i]) if i in shared else sources[i] for i in live}, sources

        def add(outer: Block, sums: Some, block: Block) -> Some:
            pieces = plan.take(sources, block)
            pieces = _jax.swapped(pieces, widen({i: pieces[i] for i in live}))
            rows = [take(x, layout, block) for x, layout in known]
            out, pull = _jax.pulled(lambda *xs: self._run(xs, block, *rows)[0], pieces, live)
            [grads] = pull(take(cotangent, self._layout, block).astype(out.dtype))
            inner = {axis: span for axis, span in block.items() if axis not in outer}
            return {i: _added(sums[i], grads[i], _within(live[i], outer), inner) for i in live}

        def body(outer: Block, sums: Some, inner: Block) -> Some:
            return self._if_needed(functools.partial(add, outer, sums), {**outer, **inner}, sums)

        def outer_body(totals: Some, outer: Block) -> Some:
            avals = {i: axes.block_aval(jax.typeof(totals[i]), x, outer) for i, x in live.items()}
            sums = self._inner(body, widen(jax.tree.map(_jax.zeros, avals)), outer)
            add = {i: _added if i in shared else put for i in live}
            return {
                i: add[i](x, sums[i].astype(x.dtype), live[i], outer) for i, x in totals.items()
            }

        if not self._whole:  # Or XLA would keep the forward pass's scores, and not recompute them.
            xs, cotangent = _jax.after(xs, cotangent)
        known = self._known(cotangent, *saved) if saved[1:] else []
        first, unprepare, sources = jax.vjp(prepare, {i: xs[i] for i in moving}, has_aux=True)
        totals = {i: _jax.zeros(jax.typeof(x)) for i, x in first.items()}
        return unprepare(self._outer.run(outer_body, totals))[0]

    def _inner(self, body: Callable[..., Any], carry: Any, outer: Block) -> Any:
        for loop in self._loops:
            carry = loop.run(functools.partial(body, outer), carry)
        return carry

    def _if_needed(self, fn: Callable[[Block], Any], block: Block, skipped: Any) -> Any:
        """Returns `fn` of a block, with no more keys than its rows need as the program runs."""
        if self._only:
            unwanted = ~take(*self._only, block)
            return _jax.choose(unwanted, lambda: skipped, lambda: fn(block))
        if not self._extents:
            return fn(block)
        [keys], (first, end, _) = self._roles.keys, self._extents
        layout = self._extents.layout or ()
        low, high = (
            -_jax.largest(-take(first, layout, block)),
            _jax.largest(take(end, layout, block)),
        )
        step = -(-keys.size // (_RANGES * ROWS)) * ROWS

        def part(size: int) -> Any:
            return fn({**block, keys: Span(jnp.minimum(low, keys.size - size), size)})

        sizes = [*range(step, keys.size, step), keys.size]
        return _jax.switch((high - low - 1) // step, [functools.partial(part, n) for n in sizes])

    def _known(self, cotangent: Array, result: Array, *saved: Array) -> list[ByRow]:
        """Returns the statistics, and then each row's result times its cotangent."""
        (_, first), (total, layout) = self._wanted[1:]
        every, held = [axis for dim in self._layout for axis in dim], axes_of(self._layout)
        along = (widen(result) * widen(cotangent)).reshape([axis.size for axis in every])
        along = along.sum([i for i, axis in enumerate(every) if axis not in held])
        along = along.transpose([*map(held.index, axes_of(layout))]).reshape(total.aval.shape)
        return list(zip((*saved, along), (first, layout, layout), strict=True))

    def _run(self, pieces: Sequence[Any], block: Block, *known: Array) -> list[jax.Array]:
        roles, statistics = self._roles, self._softmax.statistics

        def bind(eqn: Eqn, *arrays: Array, **changed: Any) -> Any:
            run, name = functools.partial(self._bind, eqn, **changed), eqn.primitive.name
            if known and eqn in statistics:
                # The sum's cotangent follows from the result, so only its derivative is needed.
                peak, total, along = known
                return [peak if eqn is statistics[0] else _given(run, total, along, *arrays)]
            if known and name == "exp" and statistics[0].outvars[0] in self._before(eqn):
                # Computed again, a score may round to more than the maximum. Near a mask, far more.
                arrays = (arrays[0] - lax.stop_gradient(jnp.maximum(arrays[0], 0)),)
            if name == "reduce_max" and roles.derived(eqn.invars[0]) and self._softmax.skips:
                arrays = lax.stop_gradient(arrays)  # Its gradient is zero, and slow to compute.
            return run(*arrays)

        return self._plan.run(pieces, block, bind)

    def _before(self, eqn: Eqn) -> set[Any]:
        return {var for x in _jax.needed(self._roles.open.eqns, eqn.invars) for var in x.outvars}


def statistics(roles: Roles, softmax: Softmax) -> list[ByRow]:
    """Returns each row's maximum and sum, with their layouts, if the gradient can use them."""
    found = [(eqn.outvars[0], roles.flow.layouts[eqn.outvars[0]]) for eqn in softmax.statistics]
    rows = sorted(axes_of(roles.flow.layouts[roles.result]))
    return found if all(sorted(axes_of(layout)) == rows for _, layout in found) else []


def divisor(number: int, most: int) -> int:
    """Returns the largest divisor of `number` up to `most`, or 1."""
    return next(n for n in range(min(max(most, 1), number), 0, -1) if number % n == 0)


def _given(add_up: Callable[..., Any], total: Array, along: Array, exponentials: Array) -> Array:
    """Returns `total` as the sum of some exponentials, whose cotangent is `-along / total`."""

    def backward(_: None, __: Array) -> Any:
        [summed], pull = jax.vjp(add_up, exponentials_like)
        return pull([(-along / total).astype(summed.dtype)])

    exponentials_like = _jax.zeros(jax.typeof(exponentials))
    function = jax.custom_vjp(lambda _: total)
    function.defvjp(lambda _: (total, None), backward)
    return function(exponentials)


def _added(total: Array, piece: Array, layout: Layout, block: Block) -> Array:
    return put(total, take(total, layout, block) + piece, layout, block)


def _within(layout: Layout, block: Block) -> Layout:
    """Returns the layout of one block of an array."""
    return tuple(tuple(Axis(None, block[a].size) if a in block else a for a in x) for x in layout)


def _loops(
    roles: Roles, target: _jax.Hardware | None, extents: Extents | None, shrink: int
) -> tuple[_Loop, list[_Loop]]:
    """Returns a loop over batches and heads, and those over queries that go inside it."""
    queries, keys = roles.queries, math.prod(axis.size for axis in roles.keys)
    on_cpu, devices = (target.platform == "cpu", target.unsharded) if target else (False, 0)
    budget, rows = (_CPU_SCORES, 2 * ROWS) if on_cpu else (_SCORES // shrink, 8 * ROWS)
    per_row = math.prod(axis.size for axis in roles.axes if axis != queries)
    # There are at least two blocks, and short ones if they skip keys.
    rows = max(min(rows, queries.size // (_RANGES if extents else 2)) // ROWS, 1) * ROWS
    rows = min(rows, -(-queries.size // 2))
    if devices != 1:
        rows = min(rows, max(budget * devices // per_row // ROWS, 1) * ROWS)
    fixed = extents if extents and not extents.layout else None
    length = -(-queries.size // (rows * _RANGES)) * rows if fixed else queries.size
    whole = queries.size - queries.size % rows
    loops, widest = [], 0 if fixed else keys
    for start, end in itertools.pairwise(sorted({*range(0, whole, length), whole, queries.size})):
        size = min(rows, end - start)
        steps = {queries: (Span(start, size), (end - start) // size)}
        if fixed:
            first, last = int(fixed.first[start:end].min()), int(fixed.end[start:end].max())
            steps[roles.keys[0]], widest = (Span(first, last - first), 1), max(widest, last - first)
        loops.append(_Loop(steps))
    outer, scores = {}, rows * per_row // keys * widest
    kept = axes_of(roles.flow.layouts[roles.result])
    for axis in roles.axes if devices == 1 else ():
        size = divisor(axis.size, budget * axis.size // scores)
        if axis != queries and axis in kept and roles.flow.keeps_apart(axis) and size < axis.size:
            outer[axis] = Span(0, size), axis.size // size
            scores = scores // axis.size * size
    return _Loop(outer), loops
